import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from klr_rl import KLAC, KLPO, KLQ, TabularMDP, TransitionDataset, evaluate, load, solve
from klr_rl.agents.losses.policy_evaluation import estimate_selection_bias
from klr_rl.envs import make_env
from tests.agents.helpers import ENV_IDS, get_learned_state, record_random_log, save_to_stream

MODEL = TabularMDP.from_env(make_env("klr_rl/RandomTable-v0", n_states=5))
BASELINE = np.array([0.7, 0.3, 0.0])
FAST = {"cloning_update_range": (5, 5), "log_critic_warmup": 8}


def sample_log(count, seed):
    """Independent rows from `MODEL`, under `BASELINE`."""
    rng = np.random.default_rng(seed)
    pairs = MODEL.pair_of_outcome()
    weights = MODEL.probability * BASELINE[pairs % 3]
    rows = rng.choice(len(pairs), count, p=weights / weights.sum())
    return TransitionDataset(
        observation_space=spaces.Discrete(5),
        action_space=spaces.Discrete(3),
        observations=pairs[rows] // 3,
        actions=pairs[rows] % 3,
        rewards=MODEL.reward[rows],
        next_observations=MODEL.next_state[rows],
        terminated=np.zeros(count),
    )


def test_values_and_intervals_match_the_solver():
    problem = {"gamma": 0.5, "lambda_p": 2.0, "lambda_s": -1.0}
    agent = KLQ("MlpPolicy", sample_log(30_000, 0), seed=0, **problem).learn(2500)
    exact, states = solve(MODEL, baseline=BASELINE, **problem), np.arange(5)
    errors = abs(agent.q_values(states) - exact.q)[:, :2]
    assert errors.mean() < 0.02 * np.ptp(exact.q[:, :2])
    assert not agent.action_probabilities(states)[:, 2].any()
    assert agent.update_count == 2500
    actions, hit_count = agent.predict(states, deterministic=True)[0], 0
    values = {x: evaluate(MODEL, actions, gamma=0.5, lambda_s=x).v for x in (0, -1)}
    for seed in range(1, 21):
        metrics = agent.evaluate_log(log := sample_log(1500, seed))
        for name, weight in (("value", 0), ("risk", -1)):
            expected = values[weight][log.observations[log.first_rows]].mean()
            hit_count += metrics[f"{name}_low"] <= expected <= metrics[f"{name}_high"]
            assert metrics[f"{name}_high"] - metrics[f"{name}_low"] < 0.5
    assert hit_count >= 35


def test_selection_bias_matches_the_error_of_the_larger_estimate():
    rng = np.random.default_rng(0)
    exact, noise = rng.uniform(0, 30, (200_000, 2)), rng.normal(0, [1, 2], (200_000, 2))
    occupancy = np.eye(2)[(exact + noise).argmax(axis=1)] / len(exact)
    estimate = estimate_selection_bias(exact + noise, np.ones_like(exact) * [1, 4], occupancy)
    assert estimate == pytest.approx((occupancy * noise).sum(), rel=0.1)


@pytest.mark.parametrize(("overrides", "expected"), [({}, 0), ({"min_support_ratio": 0}, 1)])
def test_an_action_that_a_deterministic_log_lacks_is_not_taken(overrides, expected):
    # Every reward is a cost, so the untrained Q of 0 is the highest.
    observations = np.random.default_rng(0).random((500, 1))
    dataset = TransitionDataset(
        observation_space=spaces.Box(0, 1, (1,)),
        action_space=spaces.Discrete(2),
        **dict.fromkeys(["observations", "next_observations"], observations),
        **dict.fromkeys(["actions", "terminated"], np.zeros(500)),
        rewards=-np.ones(500),
    )
    overrides = overrides | FAST | {"cloning_update_range": (100, 100)}
    agent = KLQ("MlpPolicy", dataset, gamma=0.5, seed=0, hyperparameters=overrides).learn(400)
    assert set(agent.predict(observations, deterministic=True)[0]) == {expected}


@pytest.mark.parametrize(("mean", "uses_tanh"), [(0.2, True), (1.8, False)])
def test_the_logging_policy_recovers_a_clipped_gaussian(mean, uses_tanh):
    actions = np.random.default_rng(0).normal(mean, 0.3, (4000, 1)).clip(-2, 2)
    dataset = TransitionDataset(
        observation_space=spaces.Discrete(1),
        action_space=spaces.Box(-2, 2, (1,)),
        actions=actions,
        **dict.fromkeys(["observations", "next_observations", "rewards"], np.zeros(4000)),
        terminated=np.ones(4000),
    )
    agent = KLAC("MlpPolicy", dataset, seed=0).learn(0)
    samples = agent.predict(np.zeros(4000, int))[0]
    assert agent.policy.logging_policy.uses_tanh == uses_tanh
    levels = [0.1, 0.5, 0.7]
    np.testing.assert_allclose(
        np.quantile(samples, levels), np.quantile(actions, levels), atol=0.04
    )


@pytest.mark.parametrize("cls", [KLQ, KLAC])
def test_training_resumes_exactly_and_goes_on_in_the_environment(cls):
    log = record_random_log(cls)
    agent = cls("MlpPolicy", log, lambda_s=-0.1, seed=0, hyperparameters=FAST).learn(32)
    resumed = load(save_to_stream(agent, include=["random_state"]), log)
    for x in (agent, resumed):
        x.learn(32, reset_num_timesteps=False)
    assert get_learned_state(resumed) == get_learned_state(agent)
    actions = agent.predict(log.observations, deterministic=True)[0]
    child = load(save_to_stream(cls("MlpPolicy", ENV_IDS[cls], baseline=agent)))
    assert np.allclose(child.predict(log.observations, deterministic=True)[0], actions, atol=1e-5)
    agent.set_env(gym.make(ENV_IDS[cls]))
    assert agent.learn(20).replay_buffer.size() == 320


def test_a_log_preloads_an_online_agent():
    agent = KLQ("MlpPolicy", "CartPole-v1", learning_starts=300, seed=0)
    agent.load_replay_buffer(record_random_log(KLQ))
    assert agent.learn(32).update_count == 16
    with pytest.raises(ValueError, match="load_replay_buffer"):
        agent.set_env(record_random_log(KLQ))


def test_masks_and_horizons_come_from_the_log():
    dataset = TransitionDataset(
        observation_space=spaces.Box(0, 1, (1,)),
        action_space=spaces.Discrete(2),
        **dict.fromkeys(["observations", "next_observations"], np.zeros((3, 1))),
        actions=[0, 1, 1],
        rewards=[1, 2, 3],
        terminated=[0, 0, 0],
        action_masks=[[1, 0], [1, 1], [0, 1]],
    )
    agent = KLQ("MlpPolicy", dataset, horizon=2, hyperparameters=FAST).learn(16)
    stored = agent.replay_buffer.get_by_age(np.arange(agent.replay_buffer.size()))
    assert (stored.rewards.tolist(), stored.terminated.tolist()) == ([2, 1], [True, False])
    assert agent.predict(np.zeros(1), action_masks=[0, 1])[0] == 1


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (KLPO, {}, "only KLQ and KLAC"),
        (KLQ, {"cvar": 0.1}, "no cvar"),
        (KLQ, {"gamma": 1}, "gamma"),
    ],
)
def test_unsupported_settings_are_named(cls, settings, message):
    with pytest.raises(ValueError, match=message):
        cls("MlpPolicy", sample_log(10, 0), **settings)
