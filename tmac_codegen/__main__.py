"""`python -m tmac_codegen` is the `tmac` command."""

from .cli import main

raise SystemExit(main())
