import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from klr_rl.envs import ActionNoise, ActionSlip, make_env

NOISY = {
    "ActionNoise": {"std": 0.3},
    "ActionSlip": {"probability": 0.3},
    "RareShock": {"probability": 0.2, "jam": 2, "push": 0.5},
    "ResampleParameters": {"l": 0.3},
}


class EchoEnv(gym.Env):
    """Its reward is the action it received."""

    observation_space = gym.spaces.Discrete(1)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, np.asarray(action).item(), False, False, {}


def collect_rewards(env, action, seed=0, steps=30):
    env.reset(seed=seed)
    return np.array([env.step(action)[1] for _ in range(steps)])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NOISY)
def test_random_wrappers_are_determined_by_the_seed(name):
    env, push = make_env("Pendulum-v1", **{name: NOISY[name]}), np.ones(1, np.float32)
    first = collect_rewards(env, push, seed=1)
    collect_rewards(env, push, seed=2)
    assert np.array_equal(first, collect_rewards(env, push, seed=1))
    assert not np.array_equal(first, collect_rewards(make_env("Pendulum-v1"), push, seed=1))
    check_env(env, skip_render_check=True)


def test_action_noise_scales_with_half_the_range():
    env = ActionNoise(EchoEnv(gym.spaces.Box(-10, 10)), std=0.1)
    assert collect_rewards(env, np.zeros(1), steps=2000).std() == pytest.approx(1, rel=0.05)
    assert collect_rewards(env, np.full(1, 10.0)).max() == 10


def test_action_slip_layers_are_independent():
    env = ActionSlip(ActionSlip(EchoEnv(gym.spaces.Discrete(1000, start=1)), 0.5), 0.5)
    assert (collect_rewards(env, 1, steps=2000) == 1).mean() == pytest.approx(0.25, abs=0.03)


def test_rare_shock_subtracts_its_penalty_and_sets_info():
    env = make_env("klr_rl/Trading-v0", steps=2000, RareShock={"probability": 0.1, "penalty": 5})
    env.reset(seed=0)
    steps = [env.step(np.zeros(1, np.float32)) for _ in range(2000)]
    assert all(reward == -5 * info["shock"] for _, reward, _, _, info in steps)
    assert np.mean([step[1] for step in steps]) == pytest.approx(-0.5, abs=0.1)


@pytest.mark.parametrize(("every", "distinct"), [("step", 5), ("episode", 1)])
def test_resample_parameters_centers_on_the_shifted_value(every, distinct):
    wrappers = {"ResampleParameters": {"l": 0.01, "every": every}, "ShiftParameters.l": 1.5}
    env = make_env("Pendulum-v1", **wrappers)
    env.reset(seed=0)
    lengths = {(env.step(np.zeros(1, np.float32)), env.unwrapped.l)[1] for _ in range(5)}
    assert len(lengths) == distinct
    assert list(lengths) == pytest.approx([1.5] * distinct, abs=0.1)


def test_shift_parameters_updates_derived_cartpole_values():
    pole = make_env("CartPole-v1", ShiftParameters={"masspole": 3, "relative": True}).unwrapped
    assert (pole.total_mass, pole.polemass_length) == pytest.approx((1.3, 0.15))


def test_flag_catastrophe_flags_rewards_at_the_threshold():
    env = make_env("CliffWalking-v1", **{"FlagCatastrophe.reward": -100})
    env.reset(seed=0)
    assert [env.step(action)[4]["catastrophe"] for action in (1, 0)] == [True, False]
