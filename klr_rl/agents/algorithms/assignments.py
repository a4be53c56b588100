"""Makes an assignment to an agent, or a change to its policy's weights, take effect or raise."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch

from klr_rl.agents.algorithms.risk_model import RiskModelUpdates
from klr_rl.agents.config.schedules import AssignedSchedule, Schedule, evaluate_setting
from klr_rl.agents.config.settings import UNSUPPORTED_REASONS
from klr_rl.agents.data.environments import check_reward_units
from klr_rl.agents.data.sb3_replay_buffer import SB3ReplayBuffer
from klr_rl.agents.networks.network import Network
from klr_rl.utils.validation import Fraction, convert_value

# The networks and buffers are built from these.
_FIXED_SETTINGS = (
    "baseline baseline_spread buffer_size cvar device horizon hyperparameters policy_kwargs "
    "radius stats_window_size use_action_masks"
)
_OTHER_NAMES = "action_space exploration_rate lr_schedule observation_space policy replay_buffer"


class Assignments(RiskModelUpdates):
    """`policy.network` and `ema_critic` are averages of the networks that learn. So a user's
    change to them is copied to those networks, or the next update would undo it."""

    ema_critic: Network
    _guarded_names: frozenset[str] = frozenset()
    _known_weights: list[torch.Tensor] | None = None  # None while the agent itself changes them.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._guarded_names:
            self._assign(name, value)
        else:
            object.__setattr__(self, name, value)

    @property
    def lr_schedule(self) -> Schedule:  # type: ignore[override]
        """The learning rate, by the progress that remains. The default does not depend on it."""

        def get_learning_rate(progress_remaining: float) -> float:
            if not callable(self.settings.learning_rate):
                return self._get_learning_rate()
            return float(evaluate_setting(self.settings, "learning_rate", progress_remaining))

        return get_learning_rate

    @contextmanager
    def adopt_changes(self) -> Iterator[None]:
        """Train on from whatever this block writes to `policy.network` or `ema_critic`."""
        known = self._known_weights or self._copy_weights()
        yield
        self._adopt_changed_weights(known)

    def _guard_assignments(self) -> None:
        settings = [field.name for field in fields(self.settings)]
        self._guarded_names = frozenset([*settings, *UNSUPPORTED_REASONS, *_OTHER_NAMES.split()])

    def _assign(self, name: str, value: Any) -> None:
        is_setting = name in vars(self.settings)
        if value is vars(self).get(name, ...) or (name == "policy" and value is self.policy):
            return
        if name == "lr_schedule":
            self._change_setting(
                "learning_rate", AssignedSchedule(value) if callable(value) else value
            )
        elif name == "exploration_rate" and self.policy.q_heads:
            self.policy.exploration_rate = convert_value(name, value, Fraction | None)
        elif name == "policy":  # torch.compile's wrapper forwards this call.
            self.policy.load_state_dict(getattr(value, "_orig_mod", value).state_dict())
        elif name == "replay_buffer" and (value is None or isinstance(value, SB3ReplayBuffer)):
            self.replay_buffer.reset()
            if value is not None:
                self._replace_transitions(value.get_state())
        elif is_setting and name not in _FIXED_SETTINGS.split():
            self._change_setting(name, value)
        else:
            advice = "pass it to the constructor, or to load" if is_setting else "build a new agent"
            reason = UNSUPPORTED_REASONS.get(name, advice)
            raise AttributeError(
                f"{type(self).__name__} cannot apply an assignment to {name}: {reason}"
            )

    def _change_setting(self, name: str, value: Any) -> None:
        if value is None and name not in ("seed", "target_kl", "tensorboard_log", "n_steps"):
            raise ValueError(f"{name} cannot be set to None")
        settings = replace(self.settings, **{name: value})
        if self.env is not None and settings.has_fixed_weight:
            check_reward_units(self.env)
        vars(self).update({"settings": settings, name: getattr(settings, name)})
        if name == "gamma" and self.policy.budget:
            self.policy.budget.gamma = settings.gamma
        if name == "seed":
            self.set_random_seed(value)
        if name == "lambda_s" and value and "risk_model" not in self.networks:
            self._setup_risk_model()
            self.networks.to(self.device)
            self._record_outcomes()

    def _setup_lr_schedule(self) -> None:
        """Stable-Baselines3's users call this after they assign `learning_rate`."""

    def _copy_weights(self) -> list[torch.Tensor]:
        networks = self.policy.network, self.ema_critic
        return [torch.cat([x.flatten() for x in n.state_dict().values()]) for n in networks]

    def _adopt_changed_weights(self, known: list[torch.Tensor] | None) -> None:
        if known is None:
            return
        current, sources = self._copy_weights(), (self.policy.network, self.ema_critic)
        names = ("actor", "previous_actor"), ("critic", "target_critic")
        for source, old, new, targets in zip(sources, known, current, names, strict=True):
            for name in () if torch.equal(old, new) else set(targets) & set(self.networks):
                self.networks[name].load_state_dict(source.state_dict())
        self._known_weights = self._known_weights and current

    @abstractmethod
    def _get_learning_rate(self) -> float:
        """The critic's, at present."""

    @abstractmethod
    def _replace_transitions(self, state: dict[str, Any]) -> None:
        """Fill the replay buffer from another's `get_state()`."""
