from pathlib import Path

import pytest

from klr_rl import TransitionDataset

FAST = "--hyperparameters {cloning_update_range=[5,5]} --seed 0"


@pytest.mark.parametrize(
    ("env", "name"), [("Pendulum-v1", "a.csv"), ("FrozenLake-v1", "a.parquet")]
)
def test_a_recorded_log_is_trained_on_resumed_and_evaluated(klr, env, name):
    assert klr(f"record random {env} --steps 400 --out {name} --json")[1]["steps"] == 400
    assert klr(f"train {name} --steps 16 --out part {FAST}")[0] == 0
    resumed = klr("train --resume part --steps 32 --json")[1]
    assert resumed["score"] == klr(f"train {name} --steps 32 --out whole {FAST} --json")[1]["score"]
    metrics = klr("evaluate part --json")[1]
    assert metrics["risk_low"] <= metrics["risk"] == resumed["score"] <= metrics["risk_high"]
    assert klr(f"record part {env} --steps 30 --out again.csv")[0] == 0
    assert len(TransitionDataset.from_file("again.csv")) == 30
    assert "Held-out loss" in klr("evaluate part again.csv")[1]


def test_no_file_of_the_users_is_replaced(klr):
    Path("mine.csv").write_text("mine")
    status, _, error = klr("record random CartPole-v1 --out mine.csv")
    assert (status, Path("mine.csv").read_text(), "exists" in error) == (1, "mine", True)
