"""The commands with `cvar`, and with a POMDP."""

from pathlib import Path

import pytest

GUESS = """discount: 0.5 values: cost states: 2 actions: left right observations: 2
T: * uniform
O: * identity
R: left : 1 : * : * 1
R: right : 0 : * : * 3
"""


def test_commands_observe_the_return_for_cvar(klr):
    assert klr("train CartPole-v1 --cvar 0.25 --steps 40 --eval-episodes 4 --out run")[0] == 0
    for source in ("run", "run/agent.zip CartPole-v1"):
        assert klr(f"evaluate {source} --episodes 4 --json")[1]["alpha"] == 0.25
    assert "cvar or lambda_s" in klr("train CartPole-v1 --cvar 0.1 --lambda-s -1")[2]


@pytest.mark.usefixtures("inline_cli")
def test_a_study_has_cvar_agents_and_the_exact_frontier(klr):
    options = "--cvar 0.05 --lambda-s 0 --only klq --seeds 1 --steps 30 --episodes 20"
    results = klr(f"compare klr_rl/CatastropheChain-v0 {options} --out study --json")[1]
    assert [row["agent"] for row in results["summary"]] == ["KLQ lambda_s=0", "KLQ cvar=0.05"]
    assert results["frontier"][-1]["cvar"] == pytest.approx(1.0)


@pytest.mark.usefixtures("inline_cli")
def test_a_recurrent_agent_gets_recurrent_ppo_as_its_peer(klr):
    options = "--set policy=MlpLstmPolicy --against recurrentppo --seeds 1 --steps 4 --episodes 2"
    status, results, _ = klr(f"compare CartPole-v1 {options} --out study --json")
    assert (status, [row["agent"] for row in results["summary"]]) == (0, ["KLPO", "RecurrentPPO"])


def test_a_pomdp_file_is_solved_and_validated_with_its_own_discount(klr):
    Path("guess.pomdp").write_text(GUESS)
    result = klr("solve guess.pomdp --json")[1]
    assert (result["start_value"], result["policy"]) == (pytest.approx(-0.5), [1, 0])
    result = klr("validate guess.pomdp --steps 20 --json")[1]
    assert (result["passed"], result["exact_value"]) == (False, pytest.approx(-0.5))
