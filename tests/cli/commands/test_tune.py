import json
import math
from pathlib import Path

import pytest

from klr_rl.cli import main
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.studies import tuning


def test_tune_writes_the_winner_as_a_recipe(inline_cli, capsys):
    pytest.importorskip("optuna")
    flags = "--objective cvar --trials 4 --seeds 1 --steps 300 --episodes 20 --set batch_size=32"
    command = ["tune", "klr_rl/IcyRoad-v0", *flags.split(), "--out", "best.toml", "--json"]
    assert main(command) == 0
    printed = json.loads(capsys.readouterr().out)
    trials = printed["trials"]
    assert Recipe.find("best.toml").settings == printed["settings"]
    assert [trial["untrained"] for trial in trials] == [1] * 4
    assert all(trial["settings"]["batch_size"] == 32 for trial in trials)
    assert all(trial["settings"]["lambda_s"] < 0 for trial in trials[1:])
    assert main(command) == 1
    assert "exists already" in capsys.readouterr().err


def run_tune(monkeypatch, fresh_scores, on_score=lambda fresh: None):
    """The search prefers tau=0.5. `fresh_scores` are those of the tuned and untuned recipes."""
    pytest.importorskip("optuna")

    def score_recipes(recipes, search, executor, is_fresh=False):
        on_score(is_fresh)
        values = fresh_scores if is_fresh else [recipe.settings.get("tau", 0) for recipe in recipes]
        pairs = zip(recipes, values, strict=True)
        return [tuning.Trial(r, v, error="failed" if math.isnan(v) else None) for r, v in pairs]

    monkeypatch.setattr(tuning, "_score_recipes", score_recipes)
    return main(["tune", "CartPole-v1", "--trials", "2", "--search", "tau=0.5", "--out", "r.toml"])


@pytest.mark.parametrize(
    ("fresh_scores", "is_tuned"),
    [
        ((2, 1), True),
        ((1, 2), False),
        ((1, 1), False),
        ((math.nan, 1), False),
        ((1, math.nan), True),
    ],
)
def test_tune_selects_on_fresh_seeds(fresh_scores, is_tuned, inline_cli, monkeypatch, capsys):
    assert run_tune(monkeypatch, fresh_scores) == 0
    assert Recipe.find("r.toml").settings == ({"tau": 0.5} if is_tuned else {})
    assert ("untuned settings are kept" in capsys.readouterr().out) != is_tuned


@pytest.mark.parametrize("at_end", [False, True])
def test_tune_keeps_a_file_that_appears_at_out(at_end, inline_cli, monkeypatch):
    def write_user_file(fresh):
        if fresh == at_end:
            Path("r.toml").write_text("user data")

    assert run_tune(monkeypatch, (2, 1), write_user_file) == 1
    assert Path("r.toml").read_text() == "user data"


def test_tune_rejects_a_recipe_with_no_free_setting(klr):
    pytest.importorskip("optuna")
    recipe = Recipe(env="CartPole-v1")
    Path("fixed.toml").write_text(recipe.resolve_defaults(recipe.build()).to_toml())
    status, _, err = klr("tune fixed.toml --workers 1 --out tuned.toml")
    assert (status, "give --search" in err) == (1, True)
