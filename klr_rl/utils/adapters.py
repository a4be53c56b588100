"""Every access to a private attribute of another Gymnasium or Stable-Baselines3 (SB3) object."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym


def iterate_wrappers(env: Any) -> Iterator[gym.Wrapper]:
    """The wrappers of `env`, outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def get_time_limit(env: Any) -> int | None:
    """The step at which `env` truncates its episodes."""
    wrappers = (w for w in iterate_wrappers(env) if isinstance(w, gym.wrappers.TimeLimit))
    return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)


def get_elapsed_steps(env: gym.Env) -> int | None:
    """The steps that the time limit of `env` has counted in this episode."""
    return (
        env.get_wrapper_attr("_elapsed_steps") if env.has_wrapper_attr("_elapsed_steps") else None
    )


def get_constructor_arguments(sb3_policy: Any) -> dict[str, Any]:
    return sb3_policy._get_constructor_parameters()


def predict_from_tensors(sb3_policy: Any, observations: Any) -> Any:
    """Deterministic actions, with no conversion to NumPy and no rescaling."""
    return sb3_policy._predict(observations, deterministic=True)


def get_update_count(model: Any) -> int:
    return model._n_updates


def override_progress(model: Any, get_progress_remaining: Callable[[], float]) -> None:
    """Make the schedules of `model` follow `get_progress_remaining`, and not its step count."""

    def update_progress(*_: int) -> None:
        model._current_progress_remaining = get_progress_remaining()

    model._update_current_progress_remaining = update_progress


def take_pending_reset_arguments(vec_env: Any) -> dict[str, Any]:
    """Clear what SB3's `seed` and `set_options` left, and return it for a Gymnasium `reset`."""
    arguments = {"seed": vec_env._seeds[0], "options": vec_env._options[0] or None}
    vec_env._reset_seeds()
    vec_env._reset_options()
    return {name: value for name, value in arguments.items() if value is not None}


def restore_sync_vector_env(env: Any, observations: list[Any], pending_resets: Any) -> None:
    """Tell a SyncVectorEnv where its environments are, after they were stepped directly."""
    env._env_obs, env._autoreset_envs = observations, pending_resets.copy()
