"""The process pool of studies and benchmarks. A worker that dies fails only its own task."""

import math
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pebble import ProcessPool


def count_usable_cores() -> int:
    """The cores that this process may use, under its affinity mask and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count or 1, math.ceil(quota / period))
    return count or 1


@contextmanager
def open_pool(
    workers: int | None,
    environment: Mapping[str, str],
    start_method: str = "spawn",  # Forking after torch has started its threads can hang.
    max_tasks: int = 0,
) -> Iterator[ProcessPool]:
    """Workers with these `environment` variables. Exiting stops the tasks that are running."""
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    count, context = workers or count_usable_cores(), multiprocessing.get_context(start_method)
    pool = ProcessPool(count, max_tasks, _initialize_worker, [environment], context)  # type: ignore[arg-type]
    try:
        yield pool
    finally:
        pool.stop()
        pool.join()


def _initialize_worker(environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(
        sys.stderr.fileno(), sys.stdout.fileno()
    )  # An environment's prints must not spoil JSON.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
