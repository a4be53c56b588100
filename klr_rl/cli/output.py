"""Print results for people and for scripts."""

__lazy_modules__ = ["rich", "rich.console", "rich.progress", "rich.table"]

import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from klr_rl.utils.json_io import format_json


def print_json(results: Any) -> None:
    print(format_json(results))


def print_to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def escape_label(label: object) -> str:
    """A label with no control characters, which would drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(label))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> None:
    """Print a table. Cells are shown as they are, never read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in row))
    if title:
        print(title)
    Console(markup=False, emoji=False, highlight=False).print(table)


@contextmanager
def open_progress_bar(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the work done. It draws on standard error, if a terminal."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with Progress(
        *columns, MofNCompleteColumn(), console=console, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda done: progress.update(task, completed=done)


def format_tensorboard_command(logs: str | Path) -> str:
    """A command that works as typed, even if the virtual environment is not active."""
    installed = Path(sys.executable).with_name("tensorboard")
    is_hidden = installed.exists() and shutil.which(installed.name) != str(installed)
    program = str(installed) if is_hidden else installed.name
    return shlex.join([program, "--logdir", str(logs)])
