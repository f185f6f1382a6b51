"""One self-contained HTML page about runs and certificates."""

from .page import write_report

__all__ = ["write_report"]
