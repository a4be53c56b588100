import math

import pytest

from klr_rl.objective import Objective, discounted_weights


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("SOC", {}),
        ("SP-SOC", {"lambda_p": 2}),
        ("RSOC", {"lambda_s": -math.inf}),
        ("RSOC", {"lambda_s": math.inf}),
        ("SP-RSOC", {"lambda_p": 2, "lambda_s": 1}),
        ("SRS-SP-RSOC", {"lambda_p": [2, 1], "lambda_s": [2, 1], "horizon": 2}),
        ("SRA-SP-RSOC", {"lambda_p": 2, "lambda_s": -2}),
        ("DRC", {"lambda_p": 2, "radius": 0.1}),
    ],
)
def test_formulation_classifies_the_objective(name, keywords):
    objective = Objective(**keywords)
    assert objective.formulation() == name
    collapsed = "SP-DOC" if "lambda_p" in keywords else "DOC"
    assert objective.formulation(deterministic=True) == collapsed


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gamma": 1.01}, "gamma must be from 0 to 1"),
        ({"gamma": None}, "gamma must be numeric"),
        ({"lambda_p": -1}, "lambda_p must be at least 0"),
        ({"lambda_p": "auto"}, "lambda_p must be numeric"),
        ({"lambda_s": math.nan}, "lambda_s must not be NaN"),
        ({"radius": -0.1}, "radius must be at least 0"),
        ({"radius": 0.1, "lambda_s": -1}, "not both"),
        ({"horizon": 2.5}, "horizon must be an integer"),
        ({"horizon": 0}, "horizon must be an integer"),
        ({"lambda_s": [1, 2], "horizon": 3}, "each of 2 steps, but horizon is 3"),
        ({"terminal_reward": [1, 2]}, "set horizon"),
        ({"lamda_s": 1}, "did you mean 'lambda_s'"),
    ],
)
def test_objective_errors_name_the_keyword(keywords, message):
    with pytest.raises(ValueError, match=message):
        Objective.from_keywords(**keywords)


@pytest.mark.parametrize(
    ("weight", "expected"), [(-4, [-4, -2, -1]), (math.inf, [math.inf] * 3), (0, [0, 0, 0])]
)
def test_discounted_weights_decay_geometrically(weight, expected):
    assert discounted_weights(weight, 0.5, 3).tolist() == expected


def test_synchronized_weight_is_that_of_the_first_step():
    objective = Objective(lambda_p=[2, 1], lambda_s=[2, 1], gamma=0.5, horizon=2)
    assert objective.get_synchronized_weight("z") == 2


@pytest.mark.parametrize(("lambda_p", "lambda_s"), [(2, 1), (2, -2), (math.inf, math.inf), (0, 0)])
def test_synchronized_weight_rejects_a_nonlinear_equation(lambda_p, lambda_s):
    with pytest.raises(ValueError, match="z needs lambda_p = lambda_s"):
        Objective(lambda_p=lambda_p, lambda_s=lambda_s).get_synchronized_weight("z")
