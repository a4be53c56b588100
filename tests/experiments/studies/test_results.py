import math

import pytest

from klr_rl.experiments.plan.study import AgentEntry
from klr_rl.experiments.reporting.comparison import run_comparison
from klr_rl.experiments.reporting.tables import build_improvement_table, build_summary_table
from tests.experiments.helpers import (
    QUICK_PPO,
    InlineExecutor,
    build_small_study,
)


def test_results_count_untrained_runs_and_omit_single_seed_intervals(tmp_path, no_report):
    results = run_comparison(build_small_study(seeds=1), tmp_path, InlineExecutor())
    assert [row["untrained"] for row in results.summary] == [1, 0]
    assert sum("made no update" in notice for notice in results.notices) == 1
    for table in (build_summary_table, build_improvement_table):
        headers, rows = table(results, results.envs[0])
        assert headers[-1] == "Untrained"
        assert "[" not in "".join(rows[0])
    for row in results.summary + results.improvement + results.curves:
        assert math.isnan(row["mean_low"])
    assert min(row["share"] for row in results.distributions) >= 1 / 20


def test_results_bound_a_catastrophe_rate_of_zero(tmp_path, no_report):
    study = build_small_study(env_kwargs={"ice": 0.0})
    (row,) = run_comparison(study, tmp_path, InlineExecutor(), only=["ppo"]).summary
    assert (row["catastrophes"], row["catastrophes_high"]) == pytest.approx((0, 0.1684), abs=1e-4)


def test_results_have_no_score_if_all_runs_failed(tmp_path, no_report):
    invalid = AgentEntry(agent="PPO", settings={"n_steps": 32, "batch_size": 1})
    results = run_comparison(build_small_study(agents=(invalid,)), tmp_path, InlineExecutor())
    assert [math.isnan(row["mean"]) for row in results.summary] == [False, True]
    assert math.isnan(results.improvement[0]["mean"])
    assert results.improvement[0]["failed"] == 2


def test_results_use_the_horizon_for_every_agent(tmp_path, no_report):
    agents = (AgentEntry(settings={"horizon": 5}), QUICK_PPO)
    results = run_comparison(
        build_small_study("Pendulum-v1", agents=agents, seeds=1), tmp_path, InlineExecutor()
    )
    assert [(row["length"], row["capped"]) for row in results.runs] == [(5, 0), (5, 0)]
