"""Score an agent by its own objective."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy.special import ndtri

from klr_rl.agents.config.schedules import evaluate_setting
from klr_rl.agents.data.mask_reader import read_env_mask
from klr_rl.agents.networks.arrays import convert_like
from klr_rl.agents.networks.observations import stack_samples
from klr_rl.envs.tasks.benchmark.base import BenchmarkEnv
from klr_rl.exact import Solution, TabularMDP, UnboundedError, evaluate, solve
from klr_rl.exact.mdp.env_table import list_transforming_wrappers
from klr_rl.experiments.evaluation import FIRST_SEED, Evaluator, get_mask_setting
from klr_rl.experiments.metrics import Tail
from klr_rl.experiments.training.estimates import Score, estimate_risk

MAX_EXACT_STATES = 20_000
MIN_EPISODES = 50
# A mean needs fewer episodes than a tail, so long ones stop at this many steps, or at this count.
MIN_NEUTRAL_STEPS, MIN_NEUTRAL_EPISODES = 10_000, 10
# Quantiles of the standard normal: in a KL that enters the return, random draws would be risk.
_NOISE = ndtri((np.arange(64, dtype=np.float32) + 0.5) / 64)


def get_stated_problem(agent: Any) -> dict[str, Any]:
    """The problem that the user asked for. A schedule counts at its end."""
    problem = agent.problem | {"lambda_s": evaluate_setting(agent.settings, "lambda_s", 0.0)}
    if callable(schedule := agent.settings.lambda_p):
        problem["lambda_p"] = schedule(0.0)
    return problem


def get_final_problem(agent: Any) -> dict[str, Any]:
    """The limit of training: lambda_p="auto" rises without bound, unless target_kl is set."""
    is_rising = agent.settings.lambda_p == "auto" and agent.settings.target_kl is None
    return get_stated_problem(agent) | ({"lambda_p": math.inf} if is_rising else {})


def query_all_states(method: Callable[..., np.ndarray], agent: Any) -> np.ndarray:
    """An agent's method on every state, with time as the first axis if there is a horizon."""
    states, horizon = np.arange(agent.observation_space.n), agent.settings.horizon
    return np.array([method(states, step=t) for t in range(horizon)]) if horizon else method(states)


def evaluate_exactly(model: TabularMDP, agent: Any, problem: dict[str, Any]) -> Solution:
    """`evaluate` for the agent's policy. With no policy term, that is its likeliest action."""
    policy = query_all_states(agent.action_probabilities, agent)
    if problem["lambda_p"] == math.inf:
        policy = np.eye(model.n_actions)[policy.argmax(axis=-1)]
    # An agent with no mask may choose a disallowed action, which plays as the first allowed one.
    disallowed_mass = np.where(model.allowed, 0.0, policy).sum(axis=-1)
    policy = np.where(model.allowed, policy, 0.0)
    policy[..., np.arange(model.n_states), model.allowed.argmax(axis=1)] += disallowed_mass
    if problem["lambda_p"] == 0:  # It is the baseline, and rounding must not cost an infinite KL.
        baseline = policy if disallowed_mass.any() else problem["baseline"]
        problem = problem | {"baseline": baseline}
        return solve(model, tol=1e-6, **problem)
    return evaluate(model, policy, tol=1e-6, **problem)


def extract_model(make_env: Callable[[], gym.Env]) -> TabularMDP:
    """The model as an agent observes it: states are observations, and every action is defined."""
    with make_env() as env, make_env() as copy:
        model = TabularMDP.from_env(env)
        cores: list[Any] = [env.unwrapped, copy.unwrapped]
        tables = [getattr(core, "fingerprint", None) or core.P for core in cores]
        if tables[0] != tables[1]:
            raise ValueError("each copy of the environment draws a new table: fix its map or seed")
        spaces = gym.spaces.Discrete(model.n_states), gym.spaces.Discrete(model.n_actions)
        is_complete = hasattr(env.unwrapped, "allowed_actions") or model.allowed.all()
        if (env.observation_space, env.action_space) != spaces or not is_complete:
            raise ValueError("the table must list every action of every state, numbered from 0")
    return model


def extract_benchmark(make_env: Callable[[], gym.Env]) -> BenchmarkEnv:
    """The benchmark task, provided that its exact solution describes the whole environment."""
    with make_env() as env:
        task, wrappers = env.unwrapped, list_transforming_wrappers(env)
    if not isinstance(task, BenchmarkEnv):
        raise ValueError(f"{task} is not a benchmark task")
    if wrappers:
        raise ValueError(f"the task's exact solution does not describe {wrappers[0]}")
    return task


def check_benchmark_problem(problem: dict[str, Any]) -> None:
    """Reject a problem for which the benchmark tasks have no exact solution."""
    for name in ("baseline", "radius", "horizon"):
        if problem[name] is not None:
            raise ValueError(f"a benchmark task has no exact solution with a {name}: remove it")
    if problem["lambda_p"] < math.inf:
        raise ValueError(
            'a benchmark task\'s exact solution needs lambda_p "auto" or inf, and no target_kl'
        )
    if problem["gamma"] == 1:
        raise ValueError("a benchmark task never terminates, so its value needs gamma below 1")


def compute_start_value(task: BenchmarkEnv, values: np.ndarray) -> float:
    """The mean over the start distribution of `values` at the task's `test_observations`."""
    return float(task.start_probabilities @ values)


def normalize_observations(agent: Any, observations: Any) -> Any:
    """Raw observations as the agent's VecNormalize presents them, if it has one."""
    normalizer = agent.get_vec_normalize_env()
    return normalizer.normalize_obs(observations) if normalizer else observations


def truncate_absorbing_states(agent: Any) -> None:
    """Spend no training steps in a table's absorbing states. Truncation keeps their values."""
    env = agent.get_env()
    if not agent.settings.horizon and env.has_attr("truncate_absorbing_states"):
        env.env_method("truncate_absorbing_states")


class Evaluation(NamedTuple):
    score: Score
    returns: np.ndarray
    """Undiscounted, and with no KL penalty."""
    realized_risk: Score
    start_values: np.ndarray


class ObjectiveScorer:
    """Scores an agent on the problem of `get_final_problem`.

    The score is exact on a table or a benchmark task. Elsewhere a nested risk cannot be sampled,
    and the risk of the whole discounted return, less the KL penalty, stands in for it. The two
    agree for a neutral agent, and for a deterministic one at gamma=1.
    """

    def __init__(
        self, make_env: Callable[[], gym.Env], horizon: int | None, episodes: int | None
    ) -> None:
        self._count, self._model, self._task = episodes, None, None
        self._accumulator = _ReturnAccumulator()
        self.evaluator = Evaluator(
            lambda: _AccumulateReturns(make_env(), self._accumulator), max_steps=horizon
        )
        with make_env() as env, suppress(ValueError):  # It has no table, or a wrong one.
            self._space = space = env.observation_space
            state_count = space.n if isinstance(space, gym.spaces.Discrete) else math.inf
            if isinstance(env.unwrapped, BenchmarkEnv):
                self._task = extract_benchmark(make_env)
            elif state_count * (horizon or 1) <= MAX_EXACT_STATES:
                self._model = extract_model(make_env)

    def __call__(self, agent: Any, training_steps: int = 0) -> Evaluation:
        """With no stated episode count, it adds episodes in proportion to `training_steps`."""
        problem = get_final_problem(agent)
        if agent.settings.target_kl:  # A constraint, whose multiplier keeps changing.
            problem["lambda_p"] = math.inf
        has_kl_penalty = 0 < problem["lambda_p"] < math.inf
        mask_setting = get_mask_setting(agent, agent.action_space)
        self._accumulator.reset(
            agent if has_kl_penalty else None, problem["lambda_p"], mask_setting
        )
        if has_kl_penalty and self._model is None:
            step_budget = training_steps / 20  # The penalty takes one network call for each step.
        elif self._model is None and self._task is None:
            step_budget = training_steps / 2  # The environment's step may dominate the run's time.
        else:
            step_budget = training_steps * 2
        saved_rng, agent.policy.rng = agent.policy.rng, np.random.default_rng(0)
        try:
            returns = self._play_episodes(agent, problem, step_budget)
        finally:
            agent.policy.rng = saved_rng
        starts = stack_samples(self._space, self._accumulator.starts)
        masks = self._accumulator.start_masks
        start_values = agent.values(
            normalize_observations(agent, starts), action_masks=None if masks[0] is None else masks
        )
        realized = estimate_risk(self._accumulator.episodes, problem)
        exact = self._compute_exact_value(agent, problem)
        return Evaluation(
            realized if exact is None else Score(exact), returns, realized, start_values
        )

    def _play_episodes(self, agent: Any, problem: dict[str, Any], step_budget: float) -> np.ndarray:
        """Any two calls share their first episodes. A budget in steps keeps runs reproducible."""
        is_neutral = not (problem["lambda_s"] or problem["radius"] or agent.settings.cvar)
        count = self._count or (MIN_NEUTRAL_EPISODES if is_neutral else MIN_EPISODES)
        max_count = Tail(agent.settings.cvar or Tail.alpha).get_episode_count(self._count)
        deterministic = problem["lambda_p"] == math.inf
        # These seeds end where those of `klr evaluate` begin, so selection does not bias it.
        first = self.evaluator.play(agent, count, FIRST_SEED - count, deterministic)
        length = first.lengths.mean()
        total = max(step_budget / length, min(MIN_EPISODES, MIN_NEUTRAL_STEPS / length))
        extra_count = min(max_count, int(total)) - count
        if extra_count <= 0:
            return first.returns
        extra = self.evaluator.play(agent, extra_count, FIRST_SEED - max_count, deterministic)
        return np.concatenate([first.returns, extra.returns])

    def _compute_exact_value(self, agent: Any, problem: dict[str, Any]) -> float | None:
        masks = agent.policy.masks
        if self._model is not None and (masks is None or masks.is_tabular):
            try:
                return evaluate_exactly(self._model, agent, problem).start_value
            except UnboundedError:  # At gamma=1, an early policy may never end its episode.
                return -math.inf
        if (task := self._task) is None:
            return None
        try:
            check_benchmark_problem(problem)
        except ValueError:
            return None
        observations = normalize_observations(agent, task.test_observations)
        actions = agent.predict(observations, deterministic=True)[0]
        values = task.evaluate_actions(actions, problem["gamma"], problem["lambda_s"])
        return compute_start_value(task, values)


class _ReturnAccumulator:
    """Each episode's first observation, and its rewards less their KL penalty."""

    def reset(self, penalized_agent: Any, lambda_p: float, mask_setting: Any) -> None:
        self.penalized_agent, self.lambda_p = penalized_agent, lambda_p
        self.mask_setting = mask_setting
        self.start_masks: list[Any] = []
        self.starts: list[Any] = []
        self.episodes: list[list[float]] = []
        self._penalties: dict[tuple[int, int], float] = {}

    def get_penalty(self, observation: Any, step: int, mask: Any) -> float:
        """Cached for Discrete observations."""
        if self.penalized_agent is None:
            return 0.0
        if mask is not None or not isinstance(observation, int | np.integer):
            return self._compute_penalty(observation, step, mask)
        key = int(observation), step if self.penalized_agent.settings.horizon else 0
        if key not in self._penalties:
            self._penalties[key] = self._compute_penalty(*key)
        return self._penalties[key]

    def _compute_penalty(self, observation: Any, step: int, mask: Any = None) -> float:
        observation = normalize_observations(self.penalized_agent, observation)
        policy = self.penalized_agent.policy
        distribution = policy.compute_distribution(policy.prepare_batch(observation, step, mask)[0])
        if policy.is_discrete:
            return float(distribution.compute_kl(distribution.log_reference)[0]) / self.lambda_p
        kl = 0.0
        if policy.is_factored:
            kl = float((distribution.probabilities * distribution.log_ratios).sum())
            distribution = distribution.gaussian
        samples = distribution.mean + distribution.std * convert_like(_NOISE, distribution.std)
        return (kl + float(distribution.compute_log_ratio(samples).mean())) / self.lambda_p


class _AccumulateReturns(gym.Wrapper):
    def __init__(self, env: gym.Env, accumulator: _ReturnAccumulator) -> None:
        super().__init__(env)
        self._accumulator = accumulator

    def reset(self, **keywords: Any) -> Any:
        self._observation, info = self.env.reset(**keywords)
        self._rewards: list[float] = []
        self._accumulator.episodes.append(self._rewards)
        self._accumulator.starts.append(deepcopy(self._observation))
        self._info: Any = info
        self._accumulator.start_masks.append(self._read_mask())
        return self._observation, info

    def step(self, action: Any) -> Any:
        mask = self._read_mask() if self._accumulator.penalized_agent else None
        penalty = self._accumulator.get_penalty(self._observation, len(self._rewards), mask)
        self._observation, reward, *rest = self.env.step(action)
        self._info = rest[-1]
        self._rewards.append(float(reward) - penalty)
        return self._observation, reward, *rest

    def _read_mask(self) -> Any:
        return read_env_mask(self.env, self._info, self._accumulator.mask_setting)
