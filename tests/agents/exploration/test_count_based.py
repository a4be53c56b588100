"""Count-based exploration."""

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLQ
from klr_rl.agents.config.hyperparameters import (
    KLQHyperparameters,
)
from klr_rl.agents.exploration.count_based import CountBasedExploration
from klr_rl.agents.networks.observations import DEFAULT_KEY
from tests.agents.helpers import (
    build_agent,
    for_each_seed,
)


def test_bonus_moves_toward_count_or_discounted_successor():
    config = KLQHyperparameters(initial_bonus=2.0, bonus_discount=0.75, bonus_learning_rate=0.5)
    counts = CountBasedExploration(spaces.Discrete(3, start=5), 2, config)
    counts.update(np.array([5, 6]), np.array([0, 1]), np.array([7, 7]), np.array([False, True]))
    assert counts.bonus_values.tolist() == [[1.75, 2], [2, 1.5], [2, 2]]
    assert counts.select_actions(np.array([5, 6]), np.random.default_rng(0)).tolist() == [1, 0]


@for_each_seed
def test_count_based_exploration_covers_states_beyond_cliff(seed):
    def count_visited_pairs(**hyperparameters):
        env, settings = (
            make_vec_env("CliffWalking-v1", 4),
            {"learning_starts": 10_000, "seed": seed},
        )
        agent = build_agent(KLQ, env, hyperparameters=hyperparameters, **settings).learn(1200)
        stored = agent.replay_buffer.get_by_age(np.arange(1200))
        return len(set(zip(stored.observations[DEFAULT_KEY], stored.actions, strict=True)))

    # The agent can act in 37 states, with 4 actions each.
    assert count_visited_pairs() >= 0.95 * 37 * 4 > count_visited_pairs(max_counted_pairs=0)
