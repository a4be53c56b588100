"""An agent's state as plain data, and the methods that save, load and export it."""

from abc import abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from stable_baselines3.common.preprocessing import is_image_space

from klr_rl.agents.algorithms.env_connection import EnvConnection
from klr_rl.agents.checkpoint import persistence
from klr_rl.agents.checkpoint.archive import read_archive, write_archive
from klr_rl.agents.data.normalization import get_statistics
from klr_rl.agents.data.resuming import get_collector_state, set_collector_state
from klr_rl.agents.data.reward_limit import RewardLimit
from klr_rl.agents.policies.export import check_format, export_program, serialize_program
from klr_rl.utils.file_io import write_atomically
from klr_rl.utils.validation import validate_integer

_COUNTERS = ("lifetime_steps", "mm_iteration_count")  # Unlike `num_timesteps`, they never restart.


class AgentState(EnvConnection):
    rng: np.random.Generator
    reward_limit: RewardLimit
    lifetime_steps: int

    def set_random_seed(self, seed: int | None = None) -> None:
        """Reseed the agent and its environments' next reset, but no global generator."""
        if seed is not None:
            self._seed_generators(seed)
            if self.collector:
                self.collector.seed(seed)

    def get_state(self, random_state: bool = False) -> dict[str, Any]:
        """All that training has changed, apart from the replay buffer, as plain data."""
        self._adopt_changed_weights(self._known_weights)
        state = self._get_progress_state()
        state["counters"] |= {name: getattr(self, name) for name in _COUNTERS}
        state |= {name: asdict(getattr(self, name)) for name in persistence.SCALAR_STATES}
        state["networks"] = self.networks.state_dict()
        state["allowed_actions"] = self.policy.masks and self.policy.masks.get_state()
        state["reward_limit"] = asdict(self.reward_limit)
        state["unterminated_steps"] = self.unterminated_steps
        state["transposed_keys"] = self.transposed_keys
        state["exploration_rate"] = self.policy.exploration_rate
        if random_state:
            state["generators"] = [rng.bit_generator.state for rng in (self.rng, self.policy.rng)]
            state["collector"] = self.collector and get_collector_state(self.collector)
            state["resume_state"] = self._get_resume_state()
        return state

    def set_state(self, state: dict[str, Any], transitions: dict[str, Any] | None = None) -> None:
        """`transitions` is the replay buffer's state."""
        self._connect_masks(state["allowed_actions"])
        if transitions is not None:
            self.replay_buffer.set_state(transitions)
        # A neutral agent has no risk model, and loading may have changed the risk setting.
        saved, current = state["networks"], self.networks.state_dict()
        networks = {k: x for k, x in saved.items() if not k.startswith("risk_model.")}
        networks |= {k: saved.get(k, x) for k, x in current.items() if k.startswith("risk_model.")}
        self.networks.load_state_dict(networks)
        self._known_weights = self._known_weights and self._copy_weights()
        self._set_progress_state(state)
        self._record_outcomes()
        for name in _COUNTERS:
            setattr(self, name, validate_integer(name, state["counters"][name], 0))
        for name in persistence.SCALAR_STATES:
            setattr(self, name, type(getattr(self, name))(**state[name]))
        # Format 1 has none of these four.
        self.reward_limit = RewardLimit(**state.get("reward_limit", {}))
        self.unterminated_steps = state.get("unterminated_steps", 0)
        self.policy.exploration_rate = state.get("exploration_rate")
        if self.collector is None:
            has_images = any(map(is_image_space, self.policy.subspaces.values()))
            self.transposed_keys = state.get("transposed_keys", None if has_images else ())
        if "generators" in state:
            self._set_random_state(state)
        elif self.seed is not None:  # Without this, it would repeat its first episodes.
            self._seed_generators(self.seed + self.lifetime_steps)

    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """Write a checkpoint. `include` may name "replay_buffer" and "random_state"."""
        persistence.save_agent(self, path, exclude, include)

    @classmethod
    def load(cls, path: Any, env: Any = None, device: Any = "auto", **options: Any) -> Self:  # type: ignore[override]
        """Read a checkpoint. Other keywords replace its settings."""
        return persistence.load_agent(cls, path, env, device, **options)

    def save_replay_buffer(self, path: Any) -> None:
        write_archive(path, "replay buffer", self.replay_buffer.get_state())

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        state = read_archive(path, "replay buffer")
        with persistence.translate_errors(path):
            self._replace_transitions(state)

    def get_parameters(self) -> dict[str, dict]:
        """Each network's state, and the scalars that give its outputs their meaning."""
        return persistence.extract_parameters(self.get_state())

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto"
    ) -> None:
        self._adopt_changed_weights(self._known_weights)
        persistence.set_parameters(self, load_path_or_dict, exact_match)
        self._known_weights = self._known_weights and self._copy_weights()

    def export(self, path: str | Path) -> None:
        """Write the deterministic policy as a .onnx or .pt2 program of raw observations."""
        write_atomically(Path(path), self.serialize_program(Path(path).suffix))

    def serialize_program(self, suffix: str) -> bytes:
        """The contents of the file that `export` writes."""
        check_format(suffix := suffix.lower())
        statistics = get_statistics(wrapper) if (wrapper := self.get_vec_normalize_env()) else {}
        program = export_program(self.policy, statistics, self.transposed_keys or ())
        return serialize_program(program, self.policy, suffix)

    def _replace_transitions(self, state: dict[str, Any]) -> None:
        buffer = self.replay_buffer
        buffer.set_state(state)
        buffer.external_count = 0 if self.update_count else buffer.size()
        self._record_outcomes()
        if self.policy.masks:
            self._record_masks(buffer.storage.map(lambda array: array[: buffer.size()]))

    def _seed_generators(self, seed: int) -> None:
        for stream, rng in enumerate((self.rng, self.policy.rng)):
            rng.bit_generator.state = np.random.default_rng([seed, stream]).bit_generator.state

    def _set_random_state(self, state: dict[str, Any]) -> None:
        for rng, saved in zip((self.rng, self.policy.rng), state["generators"], strict=True):
            rng.bit_generator.state = saved
        self._set_resume_state(state["resume_state"])
        if self.collector and state["collector"]:
            set_collector_state(self.collector, state["collector"])

    @abstractmethod
    def _get_resume_state(self) -> dict[str, Any]:
        """What only exact resuming needs."""

    @abstractmethod
    def _set_resume_state(self, state: dict[str, Any]) -> None: ...
