"""Validates the folders that `tmac survey` wrote, and puts their tables in docs/benchmark.md.

python examples/contributed_tables.py [FOLDER...]

With no folder, it takes those in tuned_configs and rewrites the manual's section. Otherwise it prints their tables.
"""

import re
import sys
from pathlib import Path

from tmac_codegen import TmacError
from tmac_codegen.report import results
from tmac_codegen.report.survey_page import markdown

ROOT = Path(__file__).resolve().parents[1]
SECTION = re.compile(r"(?<=<!-- contributed -->\n).*?(?=<!-- end of contributed -->)", re.DOTALL)


def tables(folders: list[Path]) -> str:
    return "\n\n".join(markdown(results.Results.read(folder)) for folder in folders)


def with_tables(manual: str, configs: Path) -> str:
    folders = sorted({path.parent for name in (results.NAME, results.WINNERS) for path in configs.glob(f"*/{name}")})
    text = tables(folders) or "None has been contributed yet."
    return SECTION.sub(lambda _: f"\n{text}\n\n", manual)


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            print(tables([Path(folder) for folder in sys.argv[1:]]))
        else:
            page = ROOT / "docs/benchmark.md"
            page.write_text(with_tables(page.read_text("utf-8"), ROOT / "tuned_configs"), "utf-8")
    except TmacError as error:
        sys.exit(str(error))
