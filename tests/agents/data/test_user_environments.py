"""The agent leaves an environment as it is, and copies what it keeps."""

import io
import math
import sys
import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
)

from klr_rl import KLPO, KLQ, TabularMDP
from klr_rl.envs import TabularEnv, make_env
from tests.agents.helpers import (
    FULL_STATE,
    build_agent,
    build_toy_env,
    get_learned_state,
    save_to_stream,
)


class CountEnv(gym.Env):
    """Counts from 0 in one reused array, up to `length`. The reward is the new count."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.count, self.length, self.terminates = np.zeros(1, np.float32), length, terminates
        self.resets = []

    def reset(self, **keywords):
        self.resets.append(keywords)
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        is_last = bool(self.count[0] == self.length)
        return self.count, float(self.count[0]), is_last and self.terminates, is_last, {}


class EditStep(VecEnvWrapper):
    def __init__(self, venv, edit):
        super().__init__(venv)
        self.edit = edit

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        return self.edit(*self.venv.step_wait())


def list_steps(agent):
    """The distinct (s, r, s', terminated) in the replay buffer."""
    batch = agent.replay_buffer.get_by_age(np.arange(agent.replay_buffer.size()))
    states, next_states = batch.observations[""][:, -1], batch.next_observations[""][:, -1]
    return set(
        zip(states.round(3), batch.rewards, next_states.round(3), batch.terminated, strict=True)
    )


TRUE_STEPS = {(0, 1, 1, False), (1, 2, 2, False), (2, 3, 3, False)}


@pytest.mark.parametrize(("seed", "first_seed"), [(None, None), (7, 7)])
def test_reset_gets_only_the_stated_seed(seed, first_seed):
    env = CountEnv()
    vec_env, seen = DummyVecEnv([lambda: env]), []
    agent = build_agent(KLQ, vec_env, seed=seed, horizon=2)
    agent.learn(6, lambda *_: seen.append(vec_env.envs[0]) is None)
    assert env.resets == [{"seed": first_seed}, {}, {}, {}]
    assert all(item is env for item in seen)
    vec_env.reset()
    assert [bool(vec_env.step([0])[2][0]) for _ in range(3)] == [False, False, True]


def test_reused_arrays_give_true_transitions():
    shared = np.zeros((2, 1), np.float32), np.zeros(2, np.float32)

    def reuse(observations, rewards, dones, infos):
        shared[0][:], shared[1][:] = observations, rewards
        return *shared, dones, infos

    agent = build_agent(KLQ, EditStep(make_vec_env(CountEnv, 2), reuse)).learn(18)
    assert list_steps(agent) == TRUE_STEPS


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to import torch only once")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_overwritten_final_observation_is_left_out():
    with closing(SubprocVecEnv([CountEnv], "fork")) as env, pytest.warns(match="left out"):
        assert list_steps(build_agent(KLQ, env).learn(9)) == TRUE_STEPS - {(2, 3, 3, False)}


def test_reward_is_the_outermost_wrappers_in_raw_units():
    normalized = VecNormalize(make_vec_env(CountEnv), norm_obs=False)
    env = EditStep(normalized, lambda obs, rewards, *rest: (obs, 100 - rewards, *rest))
    assert {step[1] for step in list_steps(build_agent(KLQ, env).learn(9))} == {99, 98, 97}
    assert normalized.norm_reward


def test_frame_stack_after_normalization_stores_what_the_policy_saw():
    agent, seen = build_agent(KLQ, VecFrameStack(VecNormalize(make_vec_env(CountEnv)), 2)), []
    agent.learn(2, lambda variables, _: seen.append(variables["new_obs"].copy()) is None)
    stored = agent._prepare_transitions(agent.replay_buffer.get_by_age(np.array([1, 0])))
    assert stored.next_observations[""].tolist() == np.concatenate(seen).tolist()


def test_callback_that_steps_the_environment_causes_no_false_transition():
    agent = build_agent(KLQ, CountEnv())
    agent.learn(9, lambda *_: agent.num_timesteps != 4 or bool(agent.get_env().step([0])))
    assert list_steps(agent) == TRUE_STEPS


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("horizon", [None, 2])
def test_vector_env_stores_no_transition_across_a_reset(mode, horizon):
    makers = [CountEnv, lambda: CountEnv(2, terminates=True)]
    agent = build_agent(
        KLQ, SyncVectorEnv(makers, copy=False, autoreset_mode=mode), horizon=horizon
    )
    expected = {(0, 1, 1, False), (1, 2, 2, True)} | (set() if horizon else TRUE_STEPS)
    assert list_steps(agent.learn(48)) == expected
    episodes = {(episode["r"], episode["l"]) for episode in agent.ep_info_buffer}
    assert episodes == {(3, 2)} | (set() if horizon else {(6, 3)})
    assert evaluate_policy(agent, agent.get_env(), 2)[0] == 4.5


def test_klpo_leaves_reset_steps_out_of_its_advantages():
    env = SyncVectorEnv([lambda: CountEnv(terminates=True)] * 4)
    agent = build_agent(KLPO, env, gamma=1, n_steps=6, learning_rate=0.02).learn(1500)
    assert agent.values([[0], [1], [2]]) == pytest.approx([6, 5, 3], abs=0.15)


@pytest.mark.parametrize("cls", [KLQ, KLPO])
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=5),
        lambda: make_env("CartPole-v1", ActionSlip={"probability": 0.5}),
    ],
    ids=["vector", "wrapper generator"],
)
def test_unseeded_run_resumes_exactly(cls, make):
    agent = build_agent(cls, make(), seed=None).learn(51)
    with warnings.catch_warnings(action="error", category=UserWarning):
        resumed = cls.load(save_to_stream(agent, include=FULL_STATE), make())
    states = [get_learned_state(x.learn(99, reset_num_timesteps=False)) for x in (agent, resumed)]
    assert states[0] == states[1]


def test_load_reports_an_environment_that_cannot_be_replayed():
    agent = build_agent(KLQ, gym.make_vec("CartPole-v1", 2)).learn(10)
    with pytest.warns(match="does not resume exactly"):
        KLQ.load(save_to_stream(agent, include=FULL_STATE), gym.make_vec("CartPole-v1", 2))


def test_loaded_agent_draws_new_episodes():
    agent, stream = build_agent(KLQ).learn(1), io.BytesIO()
    agent.save(stream)
    loaded = KLQ.load(stream, "CartPole-v1").learn(1)
    assert (agent.replay_buffer.observations[0] != loaded.replay_buffer.observations[0]).all()


def test_undiscounted_problem_needs_termination_or_a_horizon():
    with pytest.raises(ValueError, match="set horizon"):
        build_agent(KLQ, build_toy_env(KLQ), gamma=1).learn(40)
    with pytest.raises(ValueError, match="in 9 steps"):
        build_agent(
            KLQ, CountEnv(99), gamma=1, hyperparameters={"max_unterminated_steps": 9}
        ).learn(40)
    distant_end = TabularMDP.from_table({0: {0: [(1 - 1e-9, 0, 1, False), (1e-9, 0, 0, True)]}})
    for env, settings in [
        (build_toy_env(KLQ, terminates=True), {}),
        (gym.wrappers.TimeLimit(TabularEnv(distant_end), 3), {}),
        (build_toy_env(KLQ), {"hyperparameters": {"max_unterminated_steps": math.inf}}),
    ]:
        assert build_agent(KLQ, env, gamma=1, **settings).learn(40).num_timesteps == 40


@pytest.mark.filterwarnings("error")
def test_id_of_environment_that_cannot_render_gives_no_warning():
    assert KLQ("MlpPolicy", "klr_rl/Wear-v0").get_env().render_mode is None
