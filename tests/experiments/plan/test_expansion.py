from dataclasses import replace

import pytest

from klr_rl.experiments.jobs.job import get_episodes_filename
from klr_rl.experiments.plan.expansion import build_plan
from klr_rl.experiments.plan.study import AgentEntry, Study
from klr_rl.experiments.recipes import Recipe
from tests.experiments.helpers import ROOT, build_small_study


def test_build_plan_retrains_on_an_edited_map(tmp_path):
    keys = set()
    for text in ("S.G\n", "S.G ; the same\n", "SHG\n"):
        (tmp_path / "map.txt").write_text(text)
        study = build_small_study("klr_rl/HazardGrid-v0", {"map": str(tmp_path / "map.txt")})
        keys.add(build_plan(study, only=["ppo"]).runs[0].key)
    assert len(keys) == 2


def test_build_plan_retests_on_an_edited_sweep_map(tmp_path):
    names = set()
    for text in ("S.G\n", "SHG\n"):
        (tmp_path / "map.txt").write_text(text)
        study = build_small_study(
            "klr_rl/HazardGrid-v0", sweep={"map": [str(tmp_path / "map.txt")]}
        )
        names.add(get_episodes_filename(build_plan(study, only=["ppo"]).runs[0].conditions[1]))
    assert len(names) == 2


def test_build_plan_keeps_a_recipes_schedule(tmp_path):
    settings = {"lambda_s": {"start": 0.0, "end": -1.0}}
    recipe = Recipe(env="CartPole-v1", agent="KLPO", steps=500, n_envs=2, settings=settings)
    (tmp_path / "recipe.toml").write_text(recipe.with_settings(seed=3).to_toml())
    training = build_plan(Study.find(tmp_path / "recipe.toml")).runs[0].training
    assert (training.steps, replace(training.learner, steps=500)) == (500, recipe)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*.toml")), ids=str)
def test_build_plan_gives_example_studies_five_seeds(path):
    runs = build_plan(Study.find(path)).runs
    assert len(runs) >= 5 * len({(run.env, run.agent) for run in runs}) > 0


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    ("agent", "only", "expected", "omitted"),
    [
        (AgentEntry(), [], ["KLPO", "KLQ"], []),
        (AgentEntry(agent="KLQ"), [], ["KLQ"], []),
        (AgentEntry(name="A"), ["klq", "klac", "ppo"], ["A KLQ"], ["PPO", "KLAC"]),
        (AgentEntry(settings={"n_epochs": 1}), [], ["KLPO"], ["KLQ"]),
    ],
)
def test_build_plan_runs_or_reports_every_requested_agent(
    binary, agent, only, expected, omitted, no_report
):
    study = build_small_study(
        "study_envs:Factored-v0", {"binary": binary}, agents=(agent,), seeds=1
    )
    planned = build_plan(study, only)
    assert [run.agent for run in planned.runs] == expected
    assert [notice.split()[0] for notice in planned.notices] == omitted


def test_build_plan_rejects_mixed_horizons_unless_max_steps_equalizes_them():
    agents = (AgentEntry(grid={"horizon": [5, 9]}),)
    with pytest.raises(ValueError, match="max_steps to 5"):
        build_plan(build_small_study("Pendulum-v1", agents=agents))
    assert len(build_plan(build_small_study("Pendulum-v1", agents=agents, max_steps=5)).runs) == 4


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('[[envs]]\nenv = "a"\nagents = [{ setings = {} }]', "did you mean 'settings'"),
        ('seconds = inf\n[[envs]]\nenv = "a"', "seconds"),
        ('[[envs]]\nenv = "a"\nsweep.g = 1', "sweep.g must be a list"),
        ("envs = [3]", "envs"),
        ("envs = []", "at least one"),
    ],
)
def test_study_rejects_an_invalid_file(text, reason, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"study\.toml.*{reason}"):
        Study.find(tmp_path / "study.toml")
