import math

import gymnasium as gym
import numpy as np
import pytest

from klr_rl import KLAC, KLQ
from klr_rl.envs import make_env
from klr_rl.experiments.training.scoring import ObjectiveScorer
from tests.experiments.helpers import RISKY, make_gamble


def make_wrapped_gamble():
    """A wrapper makes the table untrustworthy, so scores must be sampled."""
    return gym.wrappers.TransformReward(make_gamble(), lambda reward: reward)


def compute_score(make, episodes, **settings):
    agent = KLQ("MlpPolicy", make(), **settings)
    return ObjectiveScorer(make, agent.settings.horizon, episodes)(agent).score.value


@pytest.mark.parametrize(("make", "tolerance"), [(make_gamble, 1e-6), (make_wrapped_gamble, 0.4)])
def test_objective_scorer_matches_the_closed_form(make, tolerance):
    entropic = -math.log((math.exp(-10) + math.exp(4)) / 2)
    assert compute_score(make, 1000, baseline=RISKY, lambda_s=-1) == pytest.approx(
        entropic, abs=tolerance
    )
    # This ball just holds the probabilities (1/4, 3/4).
    radius = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)
    assert compute_score(make, 1000, baseline=RISKY, radius=radius) == pytest.approx(
        -0.5, abs=tolerance
    )


def test_objective_scorer_discounts_and_subtracts_the_kl_penalty():
    def make():
        return gym.wrappers.TransformReward(gym.make("klr_rl/LQG-v0"), lambda _: 1.0)

    agent = KLAC("MlpPolicy", make(), gamma=0.5, horizon=3, lambda_p=2.0)
    # With N(0, 1) under tanh, against the uniform baseline: E[log N(z) - log(tanh'(z) / 2)].
    z, weights = np.polynomial.hermite_e.hermegauss(60)
    log_ratios = -(z**2) / 2 - math.log(2 * math.pi) / 2 + np.log(2 * np.cosh(z) ** 2)
    divergence = weights @ log_ratios / weights.sum()
    assert ObjectiveScorer(make, 3, 2)(agent).score.value == pytest.approx(
        1.75 * (1 - divergence / 2), abs=0.01
    )


@pytest.mark.parametrize(("settings", "is_exact"), [({}, True), ({"horizon": 9}, False)])
def test_objective_scorer_is_exact_on_a_benchmark_task(settings, is_exact):
    agent = KLQ("MlpPolicy", make_env("klr_rl/Wear-v0"), lambda_s=-0.03, **settings)
    agent.predict = lambda observations, **_: (np.ones(len(observations), int), None)
    result = ObjectiveScorer(lambda: make_env("klr_rl/Wear-v0"), None, 2)(agent)
    sampled = -1200 * (1 - 0.99 ** settings.get("horizon", 200))  # Each overhaul pays -12.
    assert result.realized_risk.value == pytest.approx(sampled)
    assert result.score.value == pytest.approx(-1200 if is_exact else sampled)


def test_objective_scorer_adds_episodes_within_the_step_budget():
    agent = KLQ("MlpPolicy", make_gamble(), baseline=RISKY)
    scorer = ObjectiveScorer(make_gamble, None, None)
    returns = [scorer(agent, steps).returns for steps in (0, 150, 10_000)]
    assert [len(sample) for sample in returns] == [50, 300, 1000]
    assert all(np.array_equal(sample, returns[2][: len(sample)]) for sample in returns)
    assert len(ObjectiveScorer(make_wrapped_gamble, None, None)(agent, 150).returns) == 75
    assert len(ObjectiveScorer(make_gamble, None, 7)(agent, 10_000).returns) == 7


@pytest.mark.parametrize(("lambda_s", "expected"), [(0.0, 25), (-0.1, 50)])
def test_only_a_neutral_agent_plays_fewer_long_episodes(lambda_s, expected):
    def make():
        return gym.make("MountainCar-v0", max_episode_steps=400)

    agent = KLQ("MlpPolicy", make(), lambda_s=lambda_s)
    assert len(ObjectiveScorer(make, None, None)(agent).returns) == expected
