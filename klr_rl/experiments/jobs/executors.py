"""Execute jobs on local cores or on a Dask cluster."""

__lazy_modules__ = ["distributed", "torch"]

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import as_completed
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import distributed
import torch
from pebble import ProcessExpired
from threadpoolctl import threadpool_limits

from klr_rl.experiments.jobs.job import Job, JobResult, describe_error, execute
from klr_rl.experiments.jobs.pool import open_pool

Executor = Callable[[Mapping[str, Job]], Iterator[tuple[str, JobResult]]]
"""Takes jobs by key, and yields each key and result on completion."""

_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA")}


@contextmanager
def open_executor(workers: int | None = None, scheduler: str | None = None) -> Iterator[Executor]:
    """Local processes, or the cluster at `scheduler`, which reassigns a lost worker's job."""
    if not scheduler:
        with open_pool(workers, _ONE_THREAD) as pool:
            yield partial(
                _run_jobs, lambda job: pool.schedule(_execute_on_one_thread, [job]), as_completed
            )
        return
    if not find_spec("distributed"):
        raise ImportError("a scheduler needs Dask: pip install 'klr-rl[dask]'")
    distributed.comm.get_address_host(scheduler)  # A client that fails on this hangs at exit.
    with distributed.Client(scheduler, timeout=10, set_as_default=False) as client:
        submit = partial(client.submit, _execute_on_one_thread, pure=False)
        yield partial(_run_jobs, submit, partial(distributed.as_completed, loop=client.loop))


def _run_jobs(
    submit: Callable[..., Any], iterate_completed: Callable[..., Any], jobs: Mapping[str, Job]
) -> Iterator[tuple[str, JobResult]]:
    keys = {submit(job): key for key, job in jobs.items()}
    for future in iterate_completed(keys):
        try:
            result = future.result()
        except ProcessExpired as error:
            result = JobResult(error=f"the worker process died, with exit code {error.exitcode}")
        except (Exception, SystemExit) as error:
            result = JobResult(error=describe_error(error))
        yield keys.pop(future), result


def _execute_on_one_thread(job: Job) -> JobResult:
    torch.set_num_threads(1)
    with threadpool_limits(1):  # NumPy was imported before the worker set its environment.
        return execute(job)
