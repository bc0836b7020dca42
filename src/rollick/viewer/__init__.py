"""`rollick view`: one page, which is served as it follows its runs, or written to a file with their data inside."""

from rollick.viewer.server import serve
from rollick.viewer.snapshot import write

__all__ = ["serve", "write"]
