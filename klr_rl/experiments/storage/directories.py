"""Output directories. Each belongs to one run, and one process writes to it at a time."""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from klr_rl.utils.file_io import PARTIAL_FILES

RECIPE = "recipe.toml"
CHECKPOINT = "checkpoint.zip"
AGENT = "agent.zip"
BEST = "best.zip"
LOGS = "tensorboard"
RECORD = ".klr-run.json"


def create_unique_directory(name: str, parent: Path = Path("runs")) -> Path:
    """The first of NAME, NAME-2 and so on that does not exist in `parent`."""
    name = re.sub(r"[^\w.-]+", "-", name)
    parent.mkdir(parents=True, exist_ok=True)
    for count in itertools.count(1):
        directory = parent / (name if count == 1 else f"{name}-{count}")
        with suppress(FileExistsError):
            directory.mkdir()
            break
    return directory


def check_directory_unused(directory: Path, *names: str) -> None:
    """Reject a directory that holds a run's files, or any of `names`."""
    for name in (RECIPE, CHECKPOINT, AGENT, BEST, LOGS, RECORD, *names):
        if os.path.lexists(directory / name):
            hint = f", or continue with `klr train --resume {directory}`" if name == RECIPE else ""
            raise FileExistsError(f"{directory} already holds a run's {name}: choose another{hint}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """The operating system releases the lock when the process ends, even by SIGKILL."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".klr-lock").acquire(blocking=False)
    except Timeout:
        raise OSError(f"another process is writing to {directory}") from None
    with lock:
        for partial_file in directory.glob(PARTIAL_FILES):
            partial_file.unlink()
        yield


@contextmanager
def claim_directory(directory: Path | None, default_name: str, *names: str) -> Iterator[Path]:
    """Lock `directory` for a new run, or else a new directory under runs/."""
    directory = directory or create_unique_directory(default_name)
    check_directory_unused(directory, *names)
    with lock_directory(directory):
        check_directory_unused(directory, *names)  # Another process may have just finished here.
        yield directory
