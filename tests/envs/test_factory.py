import pytest

from klr_rl.envs import make_env


@pytest.mark.parametrize(
    ("id", "kwargs", "message"),
    [
        ("Pendulm-v1", {}, "did you mean 'Pendulum-v1'"),
        ("no_such_module:Task-v0", {}, "no_such_module"),
        ("Pendulum-v1", {"gravity": 3}, "gravity"),
        ("Pendulum-v1", {"ActionNoize.std": 1}, "did you mean 'ActionNoise'"),
        ("Pendulum-v1", {"ShiftParameters.length": 2}, "no numeric parameter 'length'"),
        ("Pendulum-v1", {"ActionSlip.probability": 2}, "between 0 and 1"),
        ("klr_rl/Trading-v0", {"mean": "0,03"}, "mean must be a number"),
        ("CartPole-v1", {"ActionNoise": {}}, "use ActionSlip"),
    ],
)
def test_make_env_errors_name_the_invalid_argument(id, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_env(id, **kwargs)
