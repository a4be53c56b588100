"""Options that several commands share."""

__lazy_modules__ = ["klr_rl.experiments.metrics"]

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

from tyro.conf import FlagCreatePairsOff, arg
from tyro.constructors import PrimitiveConstructorSpec

from klr_rl.cli.parsing import parse_integer, parse_mapping, parse_value
from klr_rl.experiments.metrics import Tail


def _describe_list(metavar: str, parse: Callable[[list[str]], Any]) -> Any:
    return PrimitiveConstructorSpec("*", f"{metavar} ...", parse, lambda _: True, list)


def _describe_tuple(metavar: str, parse: Callable[[str], Any]) -> Any:
    return _describe_list(metavar, lambda tokens: tuple(map(parse, tokens)))


_NO_HINT = arg(help_behavior_hint="")  # The option's help states its default.
T = TypeVar("T")
Option = Annotated[T | None, _NO_HINT]
Switch = Annotated[bool, FlagCreatePairsOff, _NO_HINT]
# For a generic such as tuple[int, ...], tyro imports typeguard, which adds a third to start-up.
Keywords = Annotated[dict, _describe_list("NAME=VALUE", parse_mapping), _NO_HINT]
Names = Annotated[tuple, _describe_tuple("NAME", str), _NO_HINT]
CodeNames = Annotated[tuple, _describe_tuple("MODULE:NAME", parse_value), _NO_HINT]
Integers = Annotated[tuple, _describe_tuple("INT", parse_integer), _NO_HINT]
Floats = Annotated[tuple, _describe_tuple("FLOAT", float), _NO_HINT]
Weights = Annotated[
    tuple, _describe_tuple("FLOAT|auto", lambda x: x if x == "auto" else float(x)), _NO_HINT
]

PROBLEM_KEYS = ("gamma", "lambda_p", "lambda_s", "radius", "cvar", "horizon")


@dataclass(kw_only=True)
class OutputOptions:
    json: Switch = False
    """Print the results as JSON, and nothing else on standard output."""

    def get_given(self, *names: str) -> dict[str, Any]:
        """The values of those options among `names` that the command line set."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(kw_only=True)
class EnvOptions(OutputOptions):
    env_kwargs: Keywords = field(default_factory=dict)
    """Keywords of the environment and its wrappers: g=9.8, ActionNoise.std=0.2, start=37."""
    wrappers: CodeNames = ()
    """Your own wrappers, innermost first: module:name, or '{"module:name"={size=4}}'."""

    def __post_init__(self) -> None:
        if self.wrappers:
            self.env_kwargs = self.env_kwargs | {"wrappers": list(self.wrappers)}


@dataclass(kw_only=True)
class ProblemOptions(EnvOptions):
    gamma: Option[float] = None
    """Discount, from 0 to 1."""
    lambda_p: Option[float | Literal["auto"]] = None
    """Policy weight: the penalty is KL(policy, baseline) / lambda_p, and inf turns it off."""
    lambda_s: Option[float] = None
    """Transition weight: below 0 averse, 0 neutral, above 0 seeking."""
    radius: Option[float] = None
    """Take the worst case over a KL ball of this radius, in place of --lambda-s."""
    cvar: Option[float] = None
    """Maximize the mean of this worst fraction of the discounted returns, such as 0.05."""
    horizon: Option[int] = None
    """Number of decisions."""

    def get_problem(self) -> dict[str, Any]:
        return self.get_given(*PROBLEM_KEYS)


@dataclass(kw_only=True)
class ScoringOptions(EnvOptions):
    episodes: Option[int] = None
    """Test episodes (default: enough to put 50 in the tail)."""
    alpha: Option[float] = None
    """The fraction of worst episodes that the CVaR averages (default: cvar, or else 0.05)."""
    entropic_weight: Option[float] = None
    """The weight at which the entropic risk of returns is measured (default: -0.1)."""

    def get_tail(self, lambda_s: float | None, cvar: float | None) -> Tail:
        weight = (lambda_s or Tail.weight) if self.entropic_weight is None else self.entropic_weight
        return Tail((cvar or Tail.alpha) if self.alpha is None else self.alpha, weight)


@dataclass(kw_only=True)
class StudyOptions(ScoringOptions):
    set: Keywords = field(default_factory=dict)
    """Other settings of our agents, such as batch_size=64."""
    workers: Option[int] = None
    """Local processes, of one thread each (default: one for each core)."""
    scheduler: Option[str] = None
    """Run on the Dask cluster at this address, and not on local cores."""


def split_values(axes: dict[str, Any]) -> dict[str, list[Any]]:
    """NAME=1,2 arrives as a tuple, NAME=a,b as text, and NAME=1 as one value."""
    split = {key: v.split(",") if isinstance(v, str) else v for key, v in axes.items()}
    return {key: list(v) if isinstance(v, list | tuple) else [v] for key, v in split.items()}
