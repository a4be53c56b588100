"""Masks from `action_masks()` and from `info`."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.env_util import make_vec_env

from klr_rl import KLPO, KLQ, RiskEvalCallback, TabularMDP, solve
from klr_rl.agents.networks.observations import MASK_KEY
from klr_rl.envs import TabularEnv
from klr_rl.experiments.evaluation import play
from tests.agents.helpers import FULL_STATE, build_agent, get_learned_state, save_to_stream


class RandomMaskEnv(gym.Env):
    """Observes its mask, which it reuses. An illegal action fails. Truncated after 3 steps."""

    def __init__(self, actions=None, is_hidden=False):
        self.action_space = actions or spaces.Discrete(4)
        self.sizes = (
            [2, 2] if isinstance(actions, spaces.MultiBinary) else getattr(actions, "nvec", [4])
        )
        self.mask, self.is_hidden = np.ones(sum(self.sizes), bool), is_hidden
        self.observation_space = (
            spaces.Discrete(1) if is_hidden else spaces.Box(0, 1, self.mask.shape)
        )

    def action_masks(self):
        return self.mask

    def draw_state(self):
        self.mask[:] = np.concatenate([self.np_random.permutation(n) >= n // 2 for n in self.sizes])
        return 0 if self.is_hidden else self.mask.astype(np.float32), {"legal": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw_state()

    def step(self, action):
        assert self.mask[np.cumsum([0, *self.sizes[:-1]]) + action].all()
        self.time += 1
        observation, info = self.draw_state()
        return observation, 1.0, False, self.time == 3, info


@pytest.mark.parametrize("cls", [KLQ, KLPO])
@pytest.mark.parametrize("setting", [None, "legal"])
@pytest.mark.parametrize(
    "make",
    [
        RandomMaskEnv,
        lambda: RandomMaskEnv(is_hidden=True),
        lambda: RandomMaskEnv(spaces.MultiDiscrete([3, 2])),
        lambda: RandomMaskEnv(spaces.MultiBinary(2)),
    ],
    ids=["box", "hidden", "multi", "binary"],
)
def test_no_illegal_action_is_sent(cls, setting, make):
    callback = RiskEvalCallback(make_vec_env(make, 2), n_eval_episodes=3, eval_freq=30)
    agent = build_agent(cls, make_vec_env(make, 2), use_action_masks=setting).learn(70, callback)
    loaded, env = cls.load(save_to_stream(agent)), make()
    assert callback.last_mean_reward == evaluate_policy(loaded, make_vec_env(make), 2)[0] == 3
    assert play(loaded, make, 5, deterministic=False).returns.tolist() == [3] * 5
    with pytest.raises(ValueError, match="pass action_masks="):
        loaded.predict(env.reset()[0])


@pytest.mark.parametrize("setting", [None, "legal"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_stored_masks_belong_to_their_states(mode, setting):
    env = SyncVectorEnv([RandomMaskEnv] * 2, autoreset_mode=mode) if mode else RandomMaskEnv()
    buffer = build_agent(KLQ, env, use_action_masks=setting).learn(24).replay_buffer
    batch = buffer.get_by_age(np.arange(buffer.size()))
    assert batch.dones.sum() == len(batch.dones) / 3
    for observations in (batch.observations, batch.next_observations):
        assert observations[MASK_KEY].tolist() == observations[""].tolist()


def test_varying_masks_replace_only_the_default_tabular_batch_size():
    agents = [
        KLQ("MlpPolicy", RandomMaskEnv(is_hidden=True), batch_size=x, seed=0) for x in (None, 1024)
    ]
    assert [agent.learn(9).batch_size for agent in agents] == [256, 1024]


def test_masked_run_resumes_exactly():
    agent = build_agent(KLQ, RandomMaskEnv()).learn(40)
    resumed = KLQ.load(save_to_stream(agent, include=FULL_STATE), RandomMaskEnv())
    states = [get_learned_state(x.learn(70, reset_num_timesteps=False)) for x in (agent, resumed)]
    assert states[0] == states[1]


TABLE = {
    0: {0: [(1.0, 1, 1.0, False)], 1: [(0.5, 0, 0.0, False), (0.5, 1, 2.0, False)]},
    1: {1: [(1.0, 0, -1.0, False)], 2: [(1.0, 0, 3.0, False)]},
}


class MaskedTableEnv(gym.Env):
    """Shows only its masks, and no table."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self):
        self.table = TabularEnv(TabularMDP.from_table(TABLE))
        self.reset, self.step, self.action_masks = (
            self.table.reset,
            self.table.step,
            self.table.action_masks,
        )


def test_values_match_the_masked_table():
    problem, env = {"gamma": 0.5, "lambda_p": 0.5}, gym.wrappers.TimeLimit(MaskedTableEnv(), 5)
    agent = build_agent(
        KLQ, env, batch_size=256, policy_kwargs={"net_arch": [32]}, **problem
    ).learn(3000)
    exact = solve(TabularMDP.from_table(TABLE), **problem)
    assert agent.values([0, 1]) == pytest.approx(exact.v, rel=0.02)
    assert agent.problem["baseline"][:2] == pytest.approx(np.array([[1, 1, 0], [0, 1, 1]]) / 2)
    assert agent.predict([0, 1], deterministic=True)[0][1] == 2
    with pytest.raises(ValueError, match="does not know this state's"):
        agent.predict(2)


def test_masks_can_be_ignored_or_given_only_to_predict():
    with pytest.raises(AssertionError):
        build_agent(KLQ, RandomMaskEnv(), use_action_masks=False).learn(20)
    agent, batch = build_agent(KLPO), np.zeros((50, 4))
    assert agent.predict(batch, action_masks=[[False, True]] * 50)[0].tolist() == [1] * 50


def test_invalid_masks_are_rejected():
    agent = build_agent(KLQ, RandomMaskEnv())
    for mask, message in [([1, 1], r"shape \(1, 4\)"), ([0] * 4, "allows no action")]:
        with pytest.raises(ValueError, match=message):
            agent.predict(np.ones(4), action_masks=mask)
    with pytest.raises(ValueError, match="only the keys"):
        build_agent(KLQ, RandomMaskEnv(), use_action_masks="mask").learn(1)
    unmasked = RandomMaskEnv()
    unmasked.action_masks = None
    agent.set_env(unmasked)
    with pytest.raises(ValueError, match="use_action_masks=False"):
        agent.learn(1)
