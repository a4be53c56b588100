import json
from dataclasses import replace

import numpy as np
import pytest

import klr_rl
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.jobs.job import get_episodes_filename, read_episodes
from klr_rl.experiments.plan.expansion import build_plan
from klr_rl.experiments.plan.study import AgentEntry, Study
from klr_rl.experiments.reporting.comparison import run_comparison
from klr_rl.experiments.storage.directories import lock_directory
from klr_rl.utils.file_io import MANIFEST
from tests.experiments.helpers import (
    QUICK_PPO,
    InlineExecutor,
    build_small_study,
    extract_fixtures,
    list_scores,
)


def test_store_reruns_only_missing_or_changed_runs(tmp_path, no_report):
    study = build_small_study()
    with pytest.raises(KeyboardInterrupt):
        run_comparison(study, tmp_path, InlineExecutor(stop_after=3))
    resumed = run_comparison(study, tmp_path, second := InlineExecutor())
    assert len(second.jobs) == 1
    assert list_scores(resumed) == list_scores(
        run_comparison(study, tmp_path / "whole", InlineExecutor())
    )

    averse = AgentEntry(grid={"lambda_s": [-0.1]})
    run_comparison(
        replace(study, name="New", alpha=0.2, agents=(averse, QUICK_PPO)),
        tmp_path,
        third := InlineExecutor(),
    )
    assert [job.training.learner.settings for job in third.jobs] == [{"lambda_s": -0.1}] * 2

    swept = run_comparison(
        build_small_study(sweep={"ice": [0.0125, 1.0]}), tmp_path, fourth := InlineExecutor()
    )
    assert all(job.stored_agent and len(job.conditions) == 2 for job in fourth.jobs)
    as_trained = [row["mean"] for row in swept.robustness if row["value"] == 0.0125]
    assert as_trained == [row["mean"] for row in resumed.summary]
    assert swept.robustness[-1]["catastrophes"] > swept.summary[-1]["catastrophes"]


def test_store_replaces_a_truncated_file(tmp_path, no_report):
    first = run_comparison(build_small_study(seeds=1), tmp_path, InlineExecutor(), only=["ppo"])
    for pattern in ("episodes-*", "training.json"):
        (path,) = tmp_path.glob(f"runs/*/{pattern}")
        path.write_bytes(path.read_bytes()[:100])
        assert list_scores(
            run_comparison(build_small_study(seeds=1), tmp_path, InlineExecutor(), only=["ppo"])
        ) == list_scores(first)


def test_store_rejects_a_directory_with_other_outputs(tmp_path):
    (tmp_path / "tensorboard").mkdir()
    with pytest.raises(ValueError, match="no study wrote"):
        run_comparison(build_small_study(), tmp_path, InlineExecutor())
    assert (tmp_path / "tensorboard").exists()


def write_user_files(directory, *names):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    return paths


@pytest.mark.parametrize(
    "name",
    [
        "curves.csv",
        "robustness.csv",
        "report.html",
        "figures",
        "figures/klr_rl_IcyRoad-v0-robustness_to_ice.svg",
        "tensorboard/klr_rl_IcyRoad-v0/PPO/seed101/events.out.tfevents.0",
    ],
)
def test_store_rejects_a_user_file_before_training(name, tmp_path, no_report):
    run_comparison(build_small_study(seeds=1), tmp_path, InlineExecutor(), only=["ppo"])
    (path,) = write_user_files(tmp_path, name)
    with pytest.raises(FileExistsError, match=path.name):
        run_comparison(
            build_small_study(sweep={"ice": [1.0]}), tmp_path, executor := InlineExecutor()
        )
    assert (path.read_text(), executor.jobs) == ("user data", [])


@pytest.mark.parametrize("is_legacy", [False, True])
def test_store_removes_only_its_own_outputs(is_legacy, tmp_path):
    first = run_comparison(
        build_small_study(seeds=1, sweep={"ice": [1.0]}), tmp_path, InlineExecutor()
    )
    if is_legacy:
        (tmp_path / ".klr-study").write_text("")
        for manifest in list(tmp_path.rglob(MANIFEST)):
            manifest.unlink()
    klac_run, ppo_run = (row["folder"] for row in first.runs)
    (tmp_path / ppo_run / "training.json").unlink()
    names = ["aggregate.csv", "improvement.csv", "figures/user.svg", f"{ppo_run}/notes.txt"]
    paths = write_user_files(tmp_path, *names, "tensorboard/klr_rl_IcyRoad-v0/PPO/seed100/a.txt")
    run_comparison(build_small_study(seeds=1), tmp_path, InlineExecutor(), only=["ppo"])
    assert {path.read_text() for path in paths} == {"user data"}
    assert (tmp_path / klac_run / "agent.zip").exists()
    assert not list(tmp_path.rglob("*robustness*"))
    assert not (tmp_path / "tensorboard/klr_rl_IcyRoad-v0/KLAC").exists()


def test_run_comparison_rejects_a_locked_directory(tmp_path):
    with lock_directory(tmp_path), pytest.raises(OSError, match="another process"):
        run_comparison(build_small_study(), tmp_path, InlineExecutor())


def test_released_study_directory_reruns_and_keeps_its_files(tmp_path):
    extract_fixtures(tmp_path)
    directory, study = tmp_path / "study", Study.find(tmp_path / "study.toml")
    paths = [path for path in directory.rglob("*") if path.is_file()]
    stored = {path: path.read_bytes() for path in paths if path.parent.parent.name == "runs"}
    old_rows = json.loads((directory / "results.json").read_text())["runs"]
    results = run_comparison(study, directory, InlineExecutor())
    assert [row["error"] for row in results.runs] == [None, None]
    assert all(path.exists() for path in paths)
    assert all(path.read_bytes() == content for path, content in stored.items())
    for run, row in zip(build_plan(study).runs, old_rows, strict=True):
        learner, run_directory = run.training.learner, directory / row["folder"]
        path = run_directory / get_episodes_filename(run.conditions[0])
        returns = read_episodes(path.read_bytes()).returns
        assert returns.mean() == row["mean"]
        if run.training.is_peer:
            agent = learner.load_policy(run_directory / "policy.safetensors")
        else:
            agent = klr_rl.load(run_directory / "agent.zip")
        np.testing.assert_array_equal(play(agent, learner.make_env, 20).returns, returns)
