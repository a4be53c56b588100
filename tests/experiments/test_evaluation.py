from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import Evaluator, play

ROAD = partial(make_env, "klr_rl/IcyRoad-v0", ice=0.05)


class StepCountingPolicy:
    """Counts each episode's steps in `state`, as an agent with a horizon does."""

    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        steps = np.where(episode_start, 0, 0 if state is None else state)
        return (0.1 * steps[:, None] - observation[:, 2:] / 2).astype(np.float32), steps + 1


class ConstantPolicy:
    def predict(self, observation, **_):
        return np.full(len(observation), 3), None


def test_evaluator_matches_a_sequential_loop():
    with Evaluator(ROAD, batch=7) as evaluator:
        episodes = evaluator.play(StepCountingPolicy(), 40, seed=5)
    env, expected = ROAD(), []
    for seed in range(5, 45):
        (observation, _), state, done, total = env.reset(seed=seed), None, False, 0.0
        while not done:
            action, state = StepCountingPolicy().predict(observation[None], state, [state is None])
            observation, reward, done, _, info = env.step(action[0])
            total += reward
        expected.append((total, state[0], info["catastrophe"]))
    np.testing.assert_allclose(
        np.c_[episodes.returns, episodes.lengths, episodes.catastrophes], expected
    )
    assert 0 < episodes.catastrophes.sum() < 40


def test_play_caps_an_endless_episode():
    episodes = play(ConstantPolicy(), partial(make_env, "CliffWalking-v1"), 2)
    assert episodes.returns.tolist() == [-1000, -1000]
    assert episodes.capped.all()
    assert np.isnan(episodes.catastrophes).all()


@pytest.mark.parametrize(("horizon", "max_steps"), [(5, None), (5, 9), (5, 3), (1100, None)])
def test_play_ends_episodes_at_the_agents_horizon(horizon, max_steps):
    agent = ConstantPolicy()
    agent.settings = SimpleNamespace(horizon=horizon)
    episodes = play(agent, partial(make_env, "CliffWalking-v1"), 1, max_steps=max_steps)
    expected_length = min(horizon, max_steps or horizon)
    assert (episodes.returns[0], episodes.capped[0]) == (
        -expected_length,
        expected_length < horizon,
    )
