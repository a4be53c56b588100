"""Saves a collector's open episodes, and rebuilds them in new environments by replay."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecFrameStack

from klr_rl.agents.data.collector import Collector
from klr_rl.agents.data.episodes import MAX_REPLAYED_STEPS
from klr_rl.agents.data.normalization import list_vec_wrappers
from klr_rl.agents.networks.observations import DEFAULT_KEY, MASK_KEY
from klr_rl.utils.adapters import restore_sync_vector_env, take_pending_reset_arguments

_ADAPTER_ARRAYS = ("pending_resets", "returns", "lengths")


def get_collector_state(collector: Collector) -> dict[str, Any]:
    state = {
        "episodes": collector.episodes.get_state() if collector.observations else None,
        "observations": collector.observations,
        "raw_observations": collector.raw_observations,
        "stacks": _list_frames(collector),
        "last_observations": [_get_last_observations(collector)] if collector.episodes.envs else [],
    }
    if adapter := collector.adapter:
        state["adapter"] = {name: getattr(adapter, name) for name in _ADAPTER_ARRAYS}
    return state


def set_collector_state(collector: Collector, state: dict[str, Any]) -> None:
    """Resume mid-episode if replay ends where the run did. If not, warn: new episodes start."""
    collector.observations = {}
    if not state["observations"]:
        return
    if reason := _find_obstacle(collector, state) or _replay_episodes(collector, state):
        message = f"{reason}, so the run does not resume exactly: it starts new episodes"
        warnings.warn(message, stacklevel=2)
        return
    if adapter := collector.adapter:
        vars(adapter).update({name: state["adapter"][name] for name in _ADAPTER_ARRAYS})
        observations = [recorder.observation for recorder in collector.episodes.recorders]
        restore_sync_vector_env(collector.episodes.owner, observations, adapter.pending_resets)
    else:
        for key, rows in state["last_observations"][0].items():
            collector.core.buf_obs[key][:] = rows  # type: ignore[attr-defined]
    for frames, saved_frames in zip(_list_frames(collector), state["stacks"], strict=True):
        for target, saved in zip(frames, saved_frames, strict=True):
            target[:] = saved
    take_pending_reset_arguments(collector.core)
    collector.is_seed_pending = False
    collector.observations = state["observations"]
    collector.raw_observations = state["raw_observations"]
    collector.end_collecting()


def _find_obstacle(collector: Collector, state: dict[str, Any]) -> str | None:
    adapter, count = collector.adapter, len(collector.episodes.envs)
    if not count or not state["last_observations"]:
        return "the environments are not separate objects in this process"
    if adapter and len(adapter.list_layers()) > 1:
        return "the state of a Gymnasium vector wrapper cannot be saved"
    if state["episodes"] is None:
        return f"an episode was reset with options, or is past {MAX_REPLAYED_STEPS:,} steps"
    saved = len(state["episodes"]), "adapter" in state, MASK_KEY in state["observations"]
    if saved != (count, bool(adapter), bool(collector.masks)):
        return "the environments differ in their number, their kind or their action masks"
    return None


def _replay_episodes(collector: Collector, state: dict[str, Any]) -> str | None:
    """Returns the reason if an episode ends elsewhere than it did."""
    is_done = state["adapter"]["pending_resets"] if collector.adapter else None
    for index, recorder in enumerate(collector.episodes.recorders):
        if not (
            recorder.replay(*state["episodes"][index])
            and recorder.is_done == (is_done is not None and is_done[index])
            and all(
                np.array_equal(_select_part(recorder.observation, key, rows.dtype), rows[index])
                for key, rows in state["last_observations"][0].items()
            )
        ):
            return "the environment is not reproducible from its generators and its actions"
    return None


def _select_part(observation: Any, key: str | None, dtype: Any) -> np.ndarray:
    return np.asarray(observation[key] if key else observation, dtype)


def _get_last_observations(collector: Collector) -> dict[Any, np.ndarray]:
    """As the environments returned them, beneath every vectorized wrapper."""
    if not collector.adapter:
        return dict(collector.core.buf_obs)  # type: ignore[attr-defined]
    rows = [recorder.observation for recorder in collector.episodes.recorders]
    keys = collector.subspaces if collector.observations else {}
    return {k: np.array([_select_part(x, k, keys[k].dtype) for x in rows]) for k in keys}


def _list_frames(collector: Collector) -> list[list[np.ndarray]]:
    stacks = [
        w.stacked_obs for w in list_vec_wrappers(collector.env) if isinstance(w, VecFrameStack)
    ]
    parts = (getattr(x, "sub_stacked_observations", {DEFAULT_KEY: x}) for x in stacks)
    return [[part.stacked_obs for part in by_key.values()] for by_key in parts]
