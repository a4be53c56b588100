from pathlib import Path

import numpy as np
import pytest

from klr_rl import KLQ


def test_validate_passes_a_trained_agent_with_correct_metrics(klr):
    Path("map.txt").write_text("G = reward 1, ends\nH = reward -1, ends\n\nH S . G\n")
    status, result, _ = klr(
        "validate map.txt --gamma 0.5 --lambda-p inf --steps 3000 --seed 0 --json"
    )
    q, exact, tries = (np.array(result[key]) for key in ("q", "exact_q", "tries"))
    assert (status, result["passed"], tries.sum(), result["visited"]) == (0, True, 3000, 1)
    np.testing.assert_allclose(exact[1:3], [[-1, 0.25, 0.5, 0.25], [0.25, 0.5, 1, 0.5]], atol=1e-7)
    assert result["mean_error"] == pytest.approx(np.abs(q - exact)[tries >= 200].mean() / 2)
    assert result["regret"] == pytest.approx(0, abs=1e-6)
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--steps 100", "raise --steps"),
        ("--steps 3000 --learning-starts 3000 --horizon 9 --no-exploring-starts", "past the tol"),
    ],
)
def test_validate_fails_an_untrained_agent(klr, options, reason):
    status, out, err = klr(f"validate klr_rl/HazardGrid-v0 --seed 0 {options}")
    assert (status, "Exact V" in out, reason in err) == (1, True, True)


def test_validate_compares_an_lqg_agent_with_the_closed_form(klr):
    # One decision, reward -(x² + u²/2), baseline N(0, 1): the best action is 0 in every state.
    status, result, err = klr("validate klr_rl/LQG-v0 --horizon 1 --lambda-p 1 --steps 9 --json")
    assert (result["gain"], result["exact_gain"]) == ([[0]], [[0]])
    assert (status, result["v_error"] > 0.5, "V's mean error" in err) == (1, True, True)


def test_validate_scores_a_benchmark_task_against_its_exact_values(klr, monkeypatch):
    monkeypatch.setattr(KLQ, "predict", lambda _, x, **__: (np.zeros(len(x), int), None))
    monkeypatch.setattr(KLQ, "values", lambda _, x: x[:, 0] - 70)
    command = "validate klr_rl/Wear-v0 --lambda-s -0.03 --steps 9 --seed 0"
    status, result, err = klr(f"{command} --json")
    assert (status, "the regret" in err, "V's error" in err) == (1, True, False)
    # A policy that never overhauls has the value -138.
    assert result["gain_fraction"] == pytest.approx((86.51 - 138) / (86.51 - 71.69), abs=0.04)
    assert result["regret"] == pytest.approx((138 - 71.69) / 71.69, abs=0.01)
    assert result["signed_v_error"] == pytest.approx(1.69 / 71.69, abs=1e-4)
    assert result["weight_fraction"] == 0  # No update has run.
    assert "-86.51" in klr(command)[1]


def test_validate_reports_no_gain_fraction_for_a_neutral_agent(klr):
    _, result, _ = klr("validate klr_rl/Portfolio-v0 --steps 9 --seed 0 --json")
    assert (result["gain_fraction"], result["weight_fraction"]) == (None, None)


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--lambda-p 2", "lambda_p"),
        ("--target-kl 0.1", "target_kl"),
        ("--baseline [0.5,0.5]", "with a baseline"),
        ("--radius 0.1", "with a radius"),
        ("--horizon 5", "with a horizon"),
        ("--gamma 1", "gamma below 1"),
        ("--env-kwargs ActionSlip.probability=0.1", "describe ActionSlip"),
    ],
)
def test_validate_rejects_a_benchmark_problem_with_no_exact_solution(klr, option, reason):
    status, _, err = klr(f"validate klr_rl/Wear-v0 --steps 9 {option}")
    assert (status, reason in err, Path("runs").exists()) == (1, True, False)
