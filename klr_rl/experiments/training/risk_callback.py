"""An evaluation callback that selects the best model by a risk metric."""

import math
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, sync_envs_normalization

from klr_rl.agents.algorithms.queries import ValueQueries
from klr_rl.agents.algorithms.sb3_algorithm import record_with_interval
from klr_rl.agents.config.schedules import evaluate_setting
from klr_rl.agents.data.environments import convert_env
from klr_rl.agents.data.mask_reader import MaskReader, select_present_infos
from klr_rl.experiments.evaluation import DEFAULT_MAX_STEPS, FIRST_SEED, get_horizon
from klr_rl.experiments.metrics import Metric, Tail
from klr_rl.experiments.training.estimates import (
    Score,
    estimate_risk,
    record_prediction,
    record_returns,
)
from klr_rl.experiments.training.scoring import get_stated_problem
from klr_rl.utils.adapters import get_time_limit
from klr_rl.utils.validation import check_keys


class RiskEvalCallback(EvalCallback):
    """SB3's `EvalCallback`, which keeps the model with the best entropic risk or CVaR of returns.

    It works with any SB3 model. Every evaluation starts from the same seed, and a later model
    replaces the saved one unless it is significantly worse. The highest score is
    `best_mean_reward`, where SB3's callbacks for stopping early look for it.

    Args:
        metric: "entropic", "cvar" or "mean". By default the first, or the agent's "cvar".
        alpha: The worst fraction of episodes that the CVaR averages: the agent's own, or 0.05.
        weight: The entropic risk's weight. By default the agent's own `lambda_s`.
        **keywords: Those of `EvalCallback`.
    """

    def __init__(
        self,
        eval_env: gym.Env | VecEnv,
        *,
        metric: Metric | None = None,
        alpha: float | None = None,
        weight: float | None = None,
        n_eval_episodes: int = 100,
        **keywords: Any,
    ) -> None:
        check_keys([metric or "entropic"], get_args(Metric), "metric")
        # Without a step limit, a poor policy on CliffWalking would never return.
        is_unlimited = isinstance(eval_env, gym.Env) and get_time_limit(eval_env) is None
        self._max_steps = DEFAULT_MAX_STEPS if is_unlimited else None
        super().__init__(convert_env(eval_env), n_eval_episodes=n_eval_episodes, **keywords)
        self.metric: Metric = metric or "entropic"
        self.tail = Tail(Tail.alpha if alpha is None else alpha, weight or 0.0)
        self._has_metric, self._has_alpha = bool(metric or weight), alpha is not None
        self._has_weight = weight is not None
        self._saved_score = Score(-math.inf)

    def _init_callback(self) -> None:
        super()._init_callback()
        settings: Any = getattr(self.model, "settings", None)
        if alpha := getattr(settings, "cvar", None):
            self.metric = self.metric if self._has_metric else "cvar"
            self.tail = self.tail if self._has_alpha else Tail(alpha, self.tail.weight)
        if self.metric == "entropic" and not self._has_weight:
            if settings is None or settings.radius is not None:
                raise ValueError("this model has no lambda_s: give weight=, or use metric='cvar'")
            self.tail = Tail(self.tail.alpha, evaluate_setting(settings, "lambda_s", 0.0) or 0.0)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        is_ours = isinstance(self.model, ValueQueries)
        recorder = _PredictionRecorder(self.model, self.eval_env) if is_ours else None  # type: ignore[arg-type]
        returns, lengths = self._evaluate_policy(recorder)
        score = Score.from_sample(returns, partial(self.tail.compute_metric, self.metric))
        if recorder:
            recorder.record_logs()
        self._log_evaluation(score, returns, lengths)
        if not self._saved_score.is_significantly_above(score):
            self._saved_score = score
            if self.best_model_save_path is not None:
                self.model.save(Path(self.best_model_save_path, "best_model"))
        should_continue = True
        if score.value > self.best_mean_reward:
            self.best_mean_reward = score.value
            if self.callback_on_new_best is not None:
                should_continue = self.callback_on_new_best.on_step()
        return should_continue and self._on_event()

    def _evaluate_policy(self, on_step: Any) -> tuple[np.ndarray, np.ndarray]:
        if self.model.get_vec_normalize_env() is not None:
            sync_envs_normalization(self.training_env, self.eval_env)
        self.eval_env.seed(FIRST_SEED)
        horizon, inner = get_horizon(self.model), self.eval_env.unwrapped
        envs = inner.envs if isinstance(inner, DummyVecEnv) else []
        originals = list(envs)
        if max_steps := horizon or self._max_steps:
            envs[:] = [Monitor(gym.wrappers.TimeLimit(env, max_steps)) for env in envs]
        try:
            returns, lengths = evaluate_policy(
                on_step or self.model,
                self.eval_env,
                self.n_eval_episodes,
                deterministic=self.deterministic,
                render=self.render,
                callback=on_step,
                return_episode_rewards=True,
                warn=self.warn,
            )
        finally:
            envs[:] = originals
        if horizon and np.max(lengths) > horizon:
            raise ValueError(f"an eval_env in other processes needs max_episode_steps={horizon}")
        return np.array(returns), np.array(lengths)

    def _log_evaluation(self, score: Score, returns: np.ndarray, lengths: np.ndarray) -> None:
        self.last_mean_reward = float(returns.mean())
        record_returns(self.logger, returns, self.tail.alpha)
        self.logger.record("eval/mean_ep_length", lengths.mean())
        record_with_interval(self.logger, f"eval/{self.metric}", returns, score.statistic)
        self.logger.dump(self.num_timesteps)
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(returns.tolist())
        self.evaluations_length.append(lengths.tolist())
        if self.log_path is not None:
            np.savez(
                self.log_path,
                timesteps=self.evaluations_timesteps,
                results=self.evaluations_results,
                ep_lengths=self.evaluations_length,
            )


class _PredictionRecorder:
    """A callback of `evaluate_policy`, which keeps each episode's first V and its rewards.

    It also stands for the agent there, to give it the action masks.
    """

    def __init__(self, agent: ValueQueries, env: VecEnv) -> None:
        self.agent, self.core = agent, env.unwrapped
        self.reader = agent.policy.masks and MaskReader(env, agent.settings.use_action_masks)
        self.masks: np.ndarray | None = None
        self._infos: Any = None
        self._rewards: Any = None
        self._dones = np.ones(env.num_envs, bool)
        self.values: list[float] = []
        self.episodes: list[list[float]] = []
        self._open_episodes: dict[int, list[float]] = {}

    def predict(self, observations: Any, **keywords: Any) -> Any:
        if self.reader and self.reader.has_masks and (known := self.agent.policy.masks):
            infos = select_present_infos(self.core, self._infos, self._dones)
            # With next-step autoreset, an episode's last state is observed too.
            self.masks = self.reader.read_masks(known, observations, infos, self._dones)
        return self.agent.predict(
            observations, action_masks=self.masks, reward=self._rewards, **keywords
        )

    def __call__(self, variables: dict[str, Any], _: object) -> None:
        index, self._infos, self._dones = variables["i"], variables["infos"], variables["dones"]
        self._rewards = variables["rewards"]
        if variables["current_lengths"][index] == 1:
            values = self.agent.values(variables["observations"], action_masks=self.masks)
            self.values.append(float(values[index]))
            self.episodes.append([])
            self._open_episodes[index] = self.episodes[-1]
        self._open_episodes[index].append(float(variables["reward"]))

    def record_logs(self) -> None:
        problem = get_stated_problem(self.agent)
        realized = estimate_risk(self.episodes, problem)
        record_prediction(self.agent.logger, np.array(self.values), problem["lambda_s"], realized)
