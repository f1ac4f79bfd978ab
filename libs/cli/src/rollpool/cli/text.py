"""What the commands print, with users' words made safe for a terminal."""

from __future__ import annotations

import time
from collections.abc import Iterable

from google.protobuf.timestamp_pb2 import Timestamp
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# Output that goes to a pipe is not folded to a terminal's width.
_PIPE_WIDTH = 240


def console(*, stderr: bool = False) -> Console:
    """Shows every string as it is, never as markup."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def printable(text: str) -> str:
    """One line, with control characters spelt out."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def show(*parts: RenderableType) -> None:
    output = console()
    if not output.is_terminal:
        output.width = _PIPE_WIDTH
    for part in parts:
        output.print(part)


def table(headings: Iterable[str], rows: Iterable[tuple[object, ...]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for heading in headings:
        result.add_column(Text(heading), overflow="fold")
    for row in rows:
        result.add_row(*(Text(printable(str(cell))) for cell in row))
    return result


def enum_word(name: str) -> str:
    return name.rpartition("_")[2].lower()


def local_time(moment: Timestamp) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment.seconds))
