"""`report`: one self-contained HTML page from tuning logs."""

from .page import write_report

__all__ = ["write_report"]
