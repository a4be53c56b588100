"""A study as the user states it: environments, agents, a budget and how to score them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from klr_rl.experiments.evaluation import FIRST_SEED, EpisodeCount, check_episodes
from klr_rl.experiments.metrics import Tail
from klr_rl.experiments.peers.peer import is_peer_name
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.config_files import Config, read_toml
from klr_rl.utils.validation import Count

DEFAULT_STEPS = 50_000
MAX_RUNS = 100_000
RECIPE_KEYS = (
    "n_envs",
    "normalize",
    "policy",
    "callbacks",
)  # A study lists these among an agent's settings.
_RESERVED_SETTINGS = ("seed", "tensorboard_log", "env")


@dataclass(frozen=True, kw_only=True)
class AgentEntry(Config):
    """One agent, or a grid of them."""

    agent: str = "auto"
    """One of our agents, SAC, PPO, DQN, or a fixed policy as `module:name`. "auto" is our default
    for the action space."""
    name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)
    """Lists of values. Each combination is an agent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_axes("grid", self.grid)
        for key in (self.settings | self.grid).keys() & _RESERVED_SETTINGS:
            raise ValueError(f"{key} cannot be an agent's setting: the study sets it")

    @property
    def is_peer(self) -> bool:
        return is_peer_name(self.agent)


@dataclass(frozen=True, kw_only=True)
class _Budget(Config):
    steps: Count | None = None
    seconds: Annotated[float, Meta(gt=0, le=1e12)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.seconds:
            raise ValueError("give the budget in steps or in seconds, not both")


@dataclass(frozen=True, kw_only=True)
class EnvEntry(_Budget):
    """One environment, with what applies to it alone."""

    env: str
    name: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, Any] = field(default_factory=dict)
    """Lists of values for keywords of the environment. Trained agents are tested at each."""
    sweep_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords that hold throughout the sweep, such as one that turns training's noise off."""
    agents: tuple[AgentEntry, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_axes("sweep", self.sweep)

    @property
    def label(self) -> str:
        return self.name or self.env


@dataclass(frozen=True, kw_only=True)
class Study(_Budget):
    """The contents of a study file."""

    envs: tuple[EnvEntry, ...]
    name: str = "Comparison"
    agents: tuple[AgentEntry, ...] = ()
    """Agents for every environment. If none of ours is listed, the default one is used."""
    against: tuple[str, ...] | None = None
    """Peers for every environment. By default, all that are not listed as agents."""
    seeds: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = 5
    first_seed: Annotated[int, Meta(ge=0, le=FIRST_SEED // 2)] = 100
    clock: Literal["wall", "cpu"] = "wall"
    """What seconds measure. On a busy machine, "cpu" excludes the time spent waiting."""
    episodes: EpisodeCount | None = None
    """Test episodes for each run. By default, enough to put 50 in the tail."""
    max_steps: Count | None = None
    alpha: float = 0.05
    entropic_weight: float = -0.1
    curve_points: Annotated[int, Meta(ge=1, le=1000)] = 10
    curve_episodes: EpisodeCount = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_episodes(self.test_episodes)
        if not self.envs:
            raise ValueError("a study needs at least one [[envs]] table")

    @property
    def tail(self) -> Tail:
        return Tail(self.alpha, self.entropic_weight)

    @property
    def test_episodes(self) -> int:
        return self.tail.get_episode_count(self.episodes)

    @classmethod
    def find(cls, source: str | Path) -> Self:
        """The study in a file, or else one that compares a recipe or an id with the peers."""
        is_file = Path(source).suffix.lower() == ".toml"
        if is_file and not isinstance(read_toml(source).get("env"), str):
            return cls.from_file(source)
        recipe = Recipe.find(source)
        settings = {k: v for k, v in recipe.settings.items() if k not in _RESERVED_SETTINGS}
        default = Recipe(env=recipe.env)
        settings |= {k: v for k in RECIPE_KEYS if (v := getattr(recipe, k)) != getattr(default, k)}
        return cls(
            name=recipe.env,
            envs=(EnvEntry(env=recipe.env, env_kwargs=recipe.env_kwargs),),
            agents=(AgentEntry(agent=recipe.agent or "auto", settings=settings),),
            steps=recipe.steps if is_file else None,
        )


def _check_axes(name: str, axes: dict[str, Any]) -> None:
    """Reject a grid or sweep whose entries are not lists of values."""
    for key, values in axes.items():
        if isinstance(values, dict):
            _check_axes(name, values)
        elif not isinstance(values, list | tuple) or not values:
            raise ValueError(f"{name}.{key} must be a list of values, such as [1.0, 1.5]")
