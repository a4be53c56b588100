"""The statement of a problem, shared by the exact solvers and the agents.

y      = r + γ·(1 − terminated)·V(s')
Q(s,a) = risk(y; P(·|s,a), lambda_s)     or the worst mean of y within `radius` of P
V(s)   = risk(Q; baseline(·|s), lambda_p)

This is Theorem 4 of Bhole et al., Unifying Entropy Regularization in Optimal Control.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Self

import numpy as np

from klr_rl.utils.validation import check_keys, validate_integer, validate_numbers

MAX_HORIZON = 1_000_000
# Each kind of set that `radius` bounds, and the most mass that it can take from one outcome.
AMBIGUITY_SETS: dict[str, Callable[[Any], Any]] = {
    "kl": lambda radius: -np.expm1(-radius),
    "chi2": lambda radius: 1 - 1 / (1 + radius),
    "tv": lambda radius: radius,
    "cvar": lambda radius: radius,
}


class Formulation(StrEnum):
    """The classical problems that an objective can reduce to."""

    SOC = "SOC"
    SP_SOC = "SP-SOC"
    RSOC = "RSOC"
    SP_RSOC = "SP-RSOC"
    SRS_SP_RSOC = "SRS-SP-RSOC"
    SRA_SP_RSOC = "SRA-SP-RSOC"
    DOC = "DOC"
    SP_DOC = "SP-DOC"
    DRC = "DRC"

    @property
    def description(self) -> str:
        """The expansion of the abbreviation."""
        expansions = {
            "SRS": "synchronized risk-seeking",
            "SRA": "synchronized risk-averse",
            "SP": "soft-policy",
            "SOC": "stochastic optimal control",
            "RSOC": "risk-sensitive optimal control",
            "DOC": "deterministic optimal control",
            "DRC": "distributionally robust control",
        }
        return " ".join(expansions[part] for part in self.split("-"))


@dataclass(frozen=True, kw_only=True, eq=False)
class Objective:
    """The parameters of a problem. Numbers are stored as floats, and sequences as read-only arrays.

    Attributes:
        gamma: The discount, from 0 to 1.
        lambda_p: The policy weight, from 0 to inf. The penalty is KL(π‖baseline)/lambda_p.
            With a horizon, it may have one entry for each step.
        lambda_s: The transition weight: averse below 0, seeking above. May vary by step too.
        radius: The size of the set whose worst case replaces `lambda_s`: a number, or an array of
            shape (S, A), (T,) or (T, S, A).
        ambiguity: The kind of that set: "kl" (the default), "chi2", "tv" or "cvar".
        horizon: The number of decisions T, or None for no limit.
        baseline: The reference policy, uniform by default. The exact solvers take (A,), (S, A) or
            (T, S, A) probabilities. Its consumer validates it: agents also take policies.
        terminal_reward: The value (S,) of each state when the horizon is reached.
        step_reward: Rewards (T, S, A) that are added to the model's own at each step.
    """

    gamma: float = 0.99
    lambda_p: Any = math.inf
    lambda_s: Any = 0.0
    radius: Any = None
    ambiguity: str | None = None
    horizon: int | None = None
    baseline: Any = None
    terminal_reward: Any = None
    step_reward: Any = None

    def __post_init__(self) -> None:
        if self.horizon is not None:
            object.__setattr__(self, "horizon", validate_integer("horizon", self.horizon))
        self._validate_field("gamma", dimensions=(0,), low=0.0, high=1.0)
        self._validate_field("lambda_p", dimensions=(0, 1), low=0.0)
        self._validate_field("lambda_s", dimensions=(0, 1))
        if self.radius is not None:
            self._validate_field("radius", dimensions=(0, 1, 2, 3), low=0.0)
            if np.any(self.lambda_s):
                raise ValueError("radius replaces lambda_s: set one of them, not both")
        if self.ambiguity is not None:
            check_keys([self.ambiguity], AMBIGUITY_SETS, "ambiguity")
            if self.radius is None:
                raise ValueError("ambiguity names the set that radius bounds: set radius too")
        for name, dimension in (("terminal_reward", 1), ("step_reward", 3)):
            if getattr(self, name) is not None:
                self._validate_field(name, dimensions=(dimension,))
                if not np.isfinite(getattr(self, name)).all():
                    raise ValueError(f"{name} must be finite")
        self._check_time_axes()

    @classmethod
    def from_keywords(cls, **problem: Any) -> Self:
        """Like the constructor, but an unknown keyword's error names the nearest valid one."""
        check_keys(problem, (field.name for field in fields(cls)), "keyword")
        return cls(**problem)

    def keywords(self) -> dict[str, Any]:
        """The keywords that state this problem to `solve`."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def get_weights(self, t: int) -> tuple[float, float]:
        """`lambda_p` and `lambda_s` at step `t`."""
        p, s = (w if isinstance(w, float) else float(w[t]) for w in (self.lambda_p, self.lambda_s))
        return p, s

    def formulation(self, deterministic: bool = False) -> Formulation:
        """Classify the problem. `lambda_s` and `radius` have no effect if `deterministic`."""
        is_soft = bool(np.isfinite(self.lambda_p).any())
        if deterministic:
            return Formulation.SP_DOC if is_soft else Formulation.DOC
        if self.radius is not None:
            return Formulation.DRC
        if not np.any(self.lambda_s):
            return Formulation.SP_SOC if is_soft else Formulation.SOC
        if not is_soft:
            return Formulation.RSOC
        if np.all(self.lambda_p == self.lambda_s):
            return Formulation.SRS_SP_RSOC
        if np.all(self.lambda_p == -self.lambda_s):
            return Formulation.SRA_SP_RSOC
        return Formulation.SP_RSOC

    def require_whole_return(self, result: str) -> None:
        """Reject `result` unless the nested risk is the entropic risk of the whole return."""
        weights = np.broadcast_to(self.lambda_s, self.horizon or 2)
        if not np.allclose(weights[1:], self.gamma * weights[:-1], rtol=1e-12, atol=1e-300):
            raise ValueError(
                f"{result} needs gamma=1 and a constant weight, or a horizon with the weights "
                "discounted_weights(weight, gamma, horizon): otherwise the value is a nested "
                "risk, and not the risk of the whole return"
            )

    def validate_tail(self, **measures: Any) -> tuple[str, float] | None:
        """The name and the fraction of the one of `measures`, such as `cvar`, that is not None."""
        names = [name for name, alpha in measures.items() if alpha is not None]
        if not names:
            return None
        others = {
            "lambda_s": np.any(self.lambda_s),
            "radius": self.radius is not None,
            "lambda_p": np.isfinite(self.lambda_p).any(),
        }
        for other in [*names[1:], *filter(others.get, others)]:
            raise ValueError(
                f"{names[0]} states the whole objective: set {names[0]} or {other}, not both"
            )
        alpha = validate_numbers(names[0], measures[names[0]])
        if alpha.ndim or not 0 < alpha <= 1:
            raise ValueError(f"{names[0]} must be a fraction above 0 and at most 1, not {alpha}")
        return names[0], float(alpha)

    def get_synchronized_weight(self, result: str) -> float:
        """λ at step 0 if the Bellman equation is linear. Otherwise an error that names `result`."""
        weight = self.get_weights(0)[0]
        if self.formulation() is not Formulation.SRS_SP_RSOC or not 0 < weight < math.inf:
            raise ValueError(
                f"{result} needs lambda_p = lambda_s, finite and above 0, and no radius: "
                "only then is the Bellman equation linear"
            )
        self.require_whole_return(result)
        return weight

    def _validate_field(
        self, name: str, dimensions: tuple[int, ...], low: float = -math.inf, high: float = math.inf
    ) -> None:
        user_value = getattr(self, name)
        value = validate_numbers(name, user_value)
        if value.ndim not in dimensions:
            expected = " or ".join(f"a {n}-D array" if n else "a number" for n in dimensions)
            raise ValueError(f"{name} must be {expected}, not an array of shape {value.shape}")
        outside = value[(value < low) | (value > high)]
        if outside.size:
            bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise ValueError(f"{name} must be {bounds}, not {outside[0]:g}")
        value.flags.writeable = False
        object.__setattr__(self, name, value if value.ndim else float(value))

    def _check_time_axes(self) -> None:
        if self.terminal_reward is not None and self.horizon is None:
            raise ValueError("terminal_reward applies at the horizon, so it needs one: set horizon")
        for name in ("lambda_p", "lambda_s", "radius", "step_reward"):
            value = getattr(self, name)
            if np.ndim(value) in (1, 3) and len(value) != self.horizon:
                raise ValueError(
                    f"{name} has one entry for each of {len(value)} steps, "
                    f"but horizon is {self.horizon}"
                )


def discounted_weights(weight: float, gamma: float, horizon: int) -> np.ndarray:
    """The weights λ·γ^t, which turn the nested risk into that of the whole discounted return."""
    discounts = float(gamma) ** np.arange(validate_integer("horizon", horizon))
    return np.full_like(discounts, weight) if math.isinf(weight) else weight * discounts
