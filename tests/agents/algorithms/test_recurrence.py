import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from klr_rl import KLPO, KLQ, load
from klr_rl.agents.data.memory_tracker import split_sequences
from klr_rl.agents.networks.observations import MEMORY_KEY, SEQUENCE_START_KEY, select_rows
from klr_rl.experiments.evaluation import play
from tests.agents.helpers import (
    FULL_STATE,
    IMAGE_SPACE,
    UNIT_BOX,
    ToyEnv,
    build_agent,
    get_learned_state,
    save_to_stream,
)


class CueEnv(gym.Env):
    """The fourth action must repeat a cue from the first observation, or the first reward."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def __init__(self, is_in_reward=False):
        self.is_in_reward = is_in_reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(2)), 0
        return 2 if self.is_in_reward else self.cue, {}

    def step(self, action):
        self.time += 1
        hint = (self.cue - 0.5) * (self.is_in_reward and self.time == 1)
        return 2, hint + 4.0 * (self.time == 4 and action == self.cue), self.time == 4, False, {}


@pytest.mark.parametrize("is_in_reward", [False, True])
def test_it_remembers_observations_and_rewards(is_in_reward):
    env = make_vec_env(lambda: CueEnv(is_in_reward), 8)
    agent = KLPO("MlpLstmPolicy", env, seed=0).learn(4000)
    assert play(agent, lambda: CueEnv(is_in_reward), 100).returns.min() >= 3.5
    if not is_in_reward:
        assert evaluate_policy(agent, env, 16)[0] == 4
        cues, state = np.array([0, 1]), None
        for observations in (cues, [2, 2], [2, 2]):
            state = agent.predict(observations, state, deterministic=True)[1]
        probabilities = agent.action_probabilities([2, 2], state=state, reward=0)
        assert probabilities.argmax(axis=1).tolist() == [0, 1]
        assert agent.values([2, 2], state=state, reward=0) == pytest.approx(4, abs=0.3)
        with pytest.raises(ValueError, match="state is for 2 observations"):
            agent.values([2], state=state)


def test_training_and_predict_have_the_same_memory_and_none_leaks():
    env = gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=5)
    settings = {"n_steps": 20, "hyperparameters": {"reward_dropout": 0}}
    agent = build_agent(KLPO, env, "MlpLstmPolicy", **settings).learn(76)
    batch, is_valid = agent.rollout_buffer.take_transitions()
    sequences = split_sequences(is_valid, batch.dones, 64)[1:3]
    observations = select_rows(batch.observations, np.concatenate(sequences))
    assert list(map(len, sequences)) == [5, 5]
    assert observations[MEMORY_KEY].any(axis=1).tolist() == [False, *[True] * 4] * 2
    encoder, marks = agent.policy.encoder, {SEQUENCE_START_KEY: np.arange(10) == 5}
    features = encoder(observations)
    unrolled = next(encoder.iterate_minibatches(observations | marks, features, 10))[1]
    np.testing.assert_allclose(unrolled, features, atol=1e-5)
    state = agent.predict(observations[""][:2])[1]
    hidden = agent.predict(observations[""][[0, 1]], state, np.array([True, False]), reward=1)[1][0]
    np.testing.assert_allclose(hidden[0, 0], features[-64:, 0], atol=1e-6)


def test_sequences_end_at_episodes_gaps_and_the_length_limit():
    is_valid = np.array([[1, 1], [1, 0], [1, 1], [1, 1], [1, 1]], bool)
    sequences = split_sequences(is_valid, np.arange(9) == 4, 3)
    assert [rows.tolist() for rows in sequences] == [[0, 2, 3], [5, 7], [1], [4], [6, 8]]


@pytest.mark.parametrize(
    ("policy", "space", "actions"),
    [
        ("CnnLstmPolicy", IMAGE_SPACE, spaces.MultiBinary(2)),
        ("MultiInputLstmPolicy", spaces.Dict({"x": UNIT_BOX, "k": spaces.Discrete(2)}), UNIT_BOX),
    ],
)
def test_other_spaces_train_every_part(policy, space, actions):
    agent = build_agent(KLPO, ToyEnv(space, actions), policy, n_epochs=2, lambda_s=-0.1)
    before = [x.clone() for x in agent.policy.encoder.parameters()]
    agent.learn(32)
    assert not any(map(torch.equal, before, agent.policy.encoder.parameters()))


def test_training_resumes_exactly_and_export_carries_the_state():
    settings = {"lambda_s": -0.1, "horizon": 30, "hyperparameters": {"max_advantage_passes": 1}}
    agent = build_agent(KLPO, "Pendulum-v1", "MlpLstmPolicy", **settings).learn(45)
    resumed = load(save_to_stream(agent, include=FULL_STATE), "Pendulum-v1")
    for x in (agent, resumed):
        x.learn(60, reset_num_timesteps=False)
    assert get_learned_state(resumed) == get_learned_state(agent)
    program, state, memory = agent.policy.export().module(), None, torch.zeros(2, 129)
    for step, x in enumerate(torch.rand(3, 2, 3, generator=torch.Generator().manual_seed(0))):
        expected, state = agent.predict(x.numpy(), state, deterministic=True, reward=-step)
        actions, memory = program(x, torch.full((2,), step), memory, torch.full((2,), -1.0 * step))
        np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_off_policy_agents_name_the_alternative():
    with pytest.raises(ValueError, match="ObserveHistory"):
        KLQ("MlpLstmPolicy", "CartPole-v1")
