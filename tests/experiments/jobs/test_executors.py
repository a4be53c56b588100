import math
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

from klr_rl.experiments.jobs.executors import open_executor
from klr_rl.experiments.reporting.comparison import run_comparison
from tests.experiments.helpers import (
    FAULTY_ENV,
    ROOT,
    InlineExecutor,
    build_small_study,
    list_scores,
)


def test_local_executor_fails_only_the_job_of_a_dead_worker(tmp_path, no_report):
    study = build_small_study(FAULTY_ENV, {"raises_at": 102, "exits_at": 101}, seeds=3)
    with open_executor(workers=1) as executor:
        results = run_comparison(study, tmp_path, executor, only=["ppo"])
    good, died, raised = results.runs
    assert good["error"] is None
    assert "exit code 3" in died["error"]
    assert "the simulator broke" in raised["error"]
    (row,) = results.summary
    assert (row["runs"], row["failed"], row["mean"]) == (3, 2, pytest.approx(good["mean"]))
    assert math.isnan(row["mean_low"])
    assert sum("failed" in notice for notice in results.notices) == 2


def test_dask_executor_survives_a_killed_worker(tmp_path, no_report):
    distributed = pytest.importorskip("distributed")
    marker, local = tmp_path / "hanging", "127.0.0.1"
    study = build_small_study(FAULTY_ENV, {"hang_once": str(marker)}, seeds=3)
    options = {"dashboard": False, "dashboard_address": f"{local}:0"}
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=0, host=local, scheduler_kwargs=options)
        address = stack.enter_context(cluster).scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", local]
        command += [
            "--nthreads=1",
            "--no-nanny",
            "--no-dashboard",
            f"--dashboard-address={local}:0",
        ]
        workers, python_path = {}, f"{ROOT}{os.pathsep}{ROOT / 'tests/experiments'}"
        for name in ("one", "two"):
            (tmp_path / name).mkdir()
            own = {"PYTHONPATH": python_path, "TMPDIR": str(tmp_path / name)}
            worker = subprocess.Popen(command, cwd=tmp_path / name, env=os.environ | own)
            workers[worker.pid] = stack.enter_context(worker)
            stack.callback(worker.kill)

        def kill_busy_worker():
            while not marker.is_symlink():
                time.sleep(0.05)
            workers[int(marker.readlink().name)].kill()

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        with open_executor(scheduler=address) as executor:
            results = run_comparison(study, tmp_path / "dask", executor, only=["ppo"])
        assert sum(worker.poll() is None for worker in workers.values()) == 1
    assert list_scores(results) == list_scores(
        run_comparison(study, tmp_path / "here", InlineExecutor(), only=["ppo"])
    )
