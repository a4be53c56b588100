"""Wrappers that change an environment's physical parameters.

A parameter is a numeric attribute of the unwrapped environment, such as Pendulum's `l`, or a
dotted path to one, such as MuJoCo's `model.body_mass`.
"""

import difflib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.utils import RecordConstructorArgs

from klr_rl.envs.wrappers.noise import RandomWrapper, Step


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray) and not isinstance(value, bool)


class Parameter:
    """One attribute of an environment, with the value it had when first seen."""

    def __init__(self, env: gym.Env, path: str) -> None:
        *parents, self.name = path.split(".")
        self.owner: Any = env.unwrapped
        for parent in parents:
            self.owner = getattr(self.owner, parent, None)
        value = getattr(self.owner, self.name, None)
        if not _is_numeric(value):
            known = [n for n in dir(self.owner) if _is_numeric(getattr(self.owner, n, None))]
            nearest = difflib.get_close_matches(self.name, known, n=12, cutoff=0)
            raise ValueError(
                f"{type(env.unwrapped).__name__} has no numeric parameter {path!r}"
                + (f"; it has {', '.join(nearest)}" if nearest else "")
            )
        self.nominal: Any = value.copy() if isinstance(value, np.ndarray) else value

    def set_value(self, value: Any) -> None:
        owner = self.owner
        if isinstance(self.nominal, np.ndarray):
            getattr(owner, self.name)[...] = value  # MuJoCo reads its arrays in place.
        else:
            setattr(owner, self.name, value)
        if isinstance(owner, CartPoleEnv):  # It derives these once, in its constructor.
            owner.total_mass = owner.masspole + owner.masscart
            owner.polemass_length = owner.masspole * owner.length


class ShiftParameters(gym.Wrapper, RecordConstructorArgs):
    """Set parameters once, for a test: `ShiftParameters(env, l=1.5)`.

    With `relative`, the numbers multiply the present values, which suits arrays.
    """

    def __init__(self, env: gym.Env, relative: bool = False, **values: Any) -> None:
        RecordConstructorArgs.__init__(self, relative=relative, **values)
        gym.Wrapper.__init__(self, env)
        for path, value in values.items():
            if not (_is_numeric(np.asarray(value).flat[0]) and np.isfinite(value).all()):
                raise ValueError(f"parameter {path} must be a finite number, not {value!r}")
            parameter = Parameter(env, path)
            parameter.set_value(parameter.nominal * value if relative else value)


class ResampleParameters(RandomWrapper):
    """Redraw parameters every "step" or "episode": `ResampleParameters(env, l=0.2)`.

    Each becomes its nominal value × exp(N(0, spread²)), which keeps its sign and its median.
    """

    def __init__(self, env: gym.Env, every: str = "step", **spreads: float) -> None:
        super().__init__(env, every=every, **spreads)
        if every not in ("step", "episode"):
            raise ValueError(f'every must be "step" or "episode", not {every!r}')
        if not spreads or not all(0 <= spread < np.inf for spread in spreads.values()):
            raise ValueError("ResampleParameters needs spreads of 0 or more, such as l=0.2")
        self.every = every
        self._parameters = [(Parameter(env, path), spread) for path, spread in spreads.items()]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        for parameter, _ in self._parameters:  # The last episode must not affect this one's start.
            parameter.set_value(parameter.nominal)
        start = super().reset(seed=seed, options=options)
        self._resample()
        return start

    def step(self, action: Any) -> Step:
        if self.every == "step":
            self._resample()
        return self.env.step(action)

    def _resample(self) -> None:
        for parameter, spread in self._parameters:
            parameter.set_value(parameter.nominal * self.rng.lognormal(0, spread))
