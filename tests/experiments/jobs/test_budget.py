import pytest

from klr_rl.experiments.jobs import budget
from klr_rl.experiments.plan.expansion import build_plan
from klr_rl.experiments.plan.study import AgentEntry
from klr_rl.experiments.reporting.comparison import run_comparison
from tests.experiments.helpers import InlineExecutor, build_small_study


@pytest.mark.parametrize("agent", ["ppo", "sac", "klac", "klpo"])
def test_budget_in_steps_is_equal_for_all_algorithms(agent, tmp_path, no_report):
    study = build_small_study(
        "Pendulum-v1", agents=(AgentEntry(agent=agent),), seeds=1, steps=104, episodes=1
    )
    assert run_comparison(study, tmp_path, InlineExecutor(), only=[agent]).runs[0]["steps"] == 104


def test_budget_in_seconds_ends_training_and_drives_schedules(tmp_path, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setitem(budget._CLOCKS, "wall", lambda: next(ticks))
    study = build_small_study(
        "CartPole-v1", agents=(AgentEntry(agent="dqn"),), steps=None, seconds=200.0
    )
    model, curve = budget.train_on_budget(build_plan(study, ["dqn"]).runs[0].training, tmp_path)
    assert [point["wall"] for point in curve] == pytest.approx([100, 200], abs=5)
    assert model.exploration_rate == pytest.approx(model.exploration_final_eps)
