"""A recipe specifies what to train: an environment, an agent and its settings."""

__lazy_modules__ = [
    "klr_rl.agents.checkpoint.persistence",
    "klr_rl.datasets.files",
    "klr_rl.exact.mdp.pomdp",
    "stable_baselines3.common.callbacks",
    "stable_baselines3.common.monitor",
    "stable_baselines3.common.preprocessing",
    "stable_baselines3.common.utils",
    "stable_baselines3.common.vec_env",
]

import inspect
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import gymnasium as gym
import msgspec
import tomli_w
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from klr_rl.agents.checkpoint.persistence import load
from klr_rl.agents.config.registry import AGENTS, PolicyName, get_agent_class, get_default_agent
from klr_rl.datasets.files import is_log_file
from klr_rl.envs.factory import LOG_ENV_ID, make_env, resolve_source
from klr_rl.envs.wrappers.returns import ObserveReturn
from klr_rl.exact.mdp.pomdp import TabularPOMDP
from klr_rl.experiments.storage.config_files import Config, read_toml
from klr_rl.utils.user_code import import_object, is_import_name, parse_entry, select_keywords
from klr_rl.utils.validation import Count, Positive, check_keys

_SCHEDULED_SETTINGS = ("learning_rate", "lambda_p", "lambda_s", "lambda_mm")
_CODE_SETTINGS = (*_SCHEDULED_SETTINGS, "baseline", "policy_kwargs")
_CODE_KEYS = ("features_extractor_class", "network_class", "activation_fn")  # Of policy_kwargs.


@dataclass(frozen=True, kw_only=True)
class _LinearScheduleConfig(Config):
    start: float
    end: float
    end_fraction: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """The contents of a recipe file. Reading one imports no torch; `build` does."""

    env: str
    """A Gymnasium id, or `module:name` for the module's own id, class or function."""
    agent: str | None = None
    """By default it follows the action space."""
    policy: PolicyName | None = None
    """By default it follows the observation space."""
    steps: Count = 100_000
    n_envs: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 1
    normalize: bool = False
    """Normalize observations with SB3's VecNormalize."""
    eval_every: Count = 10_000
    """Steps between the evaluations by which `klr train` selects its best agent."""
    eval_episodes: Annotated[int, msgspec.Meta(ge=1, le=100_000)] | None = None
    """By default 50, and up to 1,000 where episodes are short."""
    callbacks: list[str | dict[str, Any]] = field(default_factory=list)
    """Each is `"module:name"`, or `{"module:name": keywords}`."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keywords of `klr_rl.envs.make_env`."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Keywords of the agent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys(filter(None, [self.agent]), AGENTS, "agent")
        for entry in self.callbacks:
            parse_entry(entry)

    @classmethod
    def find(cls, env_or_file: str | Path) -> Self:
        """The recipe in a .toml file, or else the default one for an id, a model or a log."""
        if Path(env_or_file).suffix.lower() == ".toml":
            _check_key_placement(env_or_file)
            return cls.from_file(env_or_file)
        if is_log_file(path := Path(env_or_file)):
            return cls(env=LOG_ENV_ID, env_kwargs={"path": str(path.resolve())})
        env, env_kwargs = resolve_source(env_or_file)
        return cls(env=env, env_kwargs=env_kwargs)

    def with_settings(self, **settings: Any) -> Self:
        """A copy in which `settings` override the recipe's."""
        return replace(self, settings=self.settings | settings)

    def with_agent(self, agent: str | None) -> Self:
        settings = adapt_settings(self.settings, self.agent, agent)
        return replace(self, agent=agent or self.agent, settings=settings)

    def resolve_defaults(self, agent: Any) -> Self:
        """A copy that states every value in use by `agent`, which this recipe built."""
        # A loaded baseline, a linear schedule and imported code keep the recipe's notation.
        values = {k: v for k, v in vars(agent.settings).items() if not callable(v)}
        values["baseline"] = self.settings.get("baseline")
        values |= self.get_code_settings()
        settings = self.settings | msgspec.to_builtins(values)
        name = type(agent).__name__
        return replace(self, agent=name, policy=agent.policy_name, settings=settings)

    def to_toml(self) -> str:
        """The text of a file that reads back as this recipe."""
        return tomli_w.dumps(_drop_none(asdict(self) | {"callbacks": self.callbacks or None}))

    @property
    def imports_code(self) -> bool:
        """Whether building it imports a module that it names."""
        return ":" in self.env or bool(self.env_kwargs.get("wrappers") or self.get_code_settings())

    def get_code_settings(self) -> dict[str, Any]:
        """The settings that name code as `module:name`, which a checkpoint does not hold."""
        return {k: v for k, v in self.settings.items() if k in _CODE_SETTINGS and _names_code(v)}

    def import_settings(self) -> dict[str, Any]:
        """Those settings with their code, as `load` takes them."""
        return {k: _instantiate_setting(k, v) for k, v in self.get_code_settings().items()}

    def create_callbacks(self) -> list[Any]:
        return [_create_callback(*parse_entry(entry), self.make_env) for entry in self.callbacks]

    def make_env(self, **env_kwargs: Any) -> gym.Env:
        env = make_env(self.env, **self.env_kwargs | env_kwargs)
        if self.settings.get("cvar") is None or env.has_wrapper_attr("episode_return"):
            return env
        return ObserveReturn(env)

    def make_vec_env(self) -> VecEnv:
        """The training environments."""
        env = vectorize_env(self.make_env, self.n_envs)
        return VecNormalize(env, norm_reward=False) if self.normalize else env

    def build(self, **settings: Any) -> Any:
        """The untrained agent on its environments. `settings` override the recipe's."""
        env: Any = self.make_vec_env()
        agent_class = get_agent_class(
            self.agent or get_default_agent(env.action_space, self.policy)
        )
        policy = self.policy or get_default_policy(env.observation_space)
        keywords = {k: _instantiate_setting(k, v) for k, v in (self.settings | settings).items()}
        if isinstance(
            model := getattr(env.unwrapped.envs[0].unwrapped, "model", None), TabularPOMDP
        ):
            keywords = ({} if model.gamma is None else {"gamma": model.gamma}) | keywords
        return agent_class(policy, env, **keywords)


def get_setting_names(*agents: str) -> set[str]:
    return {item.name for agent in agents for item in fields(AGENTS[agent].settings_class)}


def adapt_settings(settings: dict[str, Any], old: str | None, new: str | None) -> dict[str, Any]:
    """The settings of the agent `old`, less those that do not apply to the agent `new`."""
    if old == new or old not in AGENTS or new not in AGENTS:
        return settings
    specific = get_setting_names(old) - get_setting_names(new) | {"hyperparameters"}
    if dropped := [name for name in settings if name in specific]:
        warnings.warn(f"{new} ignores {old}'s {', '.join(dropped)}", stacklevel=2)
    return {name: value for name, value in settings.items() if name not in specific}


def vectorize_env(make: Callable[[], gym.Env], count: int) -> VecEnv:
    return DummyVecEnv([lambda: Monitor(make())] * count)


def get_default_policy(observation_space: gym.Space) -> str:
    """The name of the policy that suits an observation space, for our agents and SB3's."""
    if isinstance(observation_space, gym.spaces.Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_image_space(observation_space) else "MlpPolicy"


def _check_key_placement(path: str | Path) -> None:
    """In TOML a key belongs to the table above it, which is easy to get wrong."""
    mapping = read_toml(path)
    for key in mapping.keys() & get_setting_names(*AGENTS):
        raise ValueError(f"{path}: {key} is a setting of the agent: put it under [settings]")
    if isinstance(settings := mapping.get("settings"), dict):
        for key in settings.keys() & {item.name for item in fields(Recipe)}:
            raise ValueError(f"{path}: {key} is not a setting: put it above the first table")


def _drop_none(mapping: dict[str, Any]) -> dict[str, Any]:
    """TOML has no None. Omitting a key selects its default, as None does."""
    items = {key: value for key, value in mapping.items() if value is not None and value != {}}
    return {k: _drop_none(v) if isinstance(v, dict) else v for k, v in items.items()}


def _names_code(value: Any) -> bool:
    values = map(value.get, _CODE_KEYS) if isinstance(value, dict) else [value]
    return any(map(is_import_name, values))


def _create_callback(name: str, keywords: dict[str, Any], make_env: Callable[..., gym.Env]) -> Any:
    """From a callback, what builds one, or a function of SB3's `locals` and `globals`."""
    target = import_object(name)
    try:
        if not isinstance(target, BaseCallback):
            keywords = select_keywords(target, make_env=make_env) | keywords
            parameters = inspect.signature(target).parameters.values()
            required = [p for p in parameters if p.default is p.empty and p.name not in keywords]
            if inspect.isfunction(target) and len(required) == 2:
                return ConvertCallback(partial(target, **keywords))
            target = target(**keywords)
    except TypeError as error:
        raise ValueError(f"cannot build the callback {name}: {error}") from error
    if not isinstance(target, BaseCallback):
        raise ValueError(f"{name} must give a Stable-Baselines3 callback, not {target!r:.60}")
    return target


def _instantiate_setting(name: str, value: Any) -> Any:
    """A file gives code as `module:name`, a baseline as a path, and a schedule as a table."""
    if name in _CODE_SETTINGS and _names_code(value):
        if not isinstance(value, dict):
            return import_object(value)
        return value | {
            k: import_object(value[k]) for k in _CODE_KEYS if is_import_name(value.get(k))
        }
    if name == "baseline" and isinstance(value, str):
        return load(value)
    if name not in _SCHEDULED_SETTINGS or not isinstance(value, dict):
        return value
    if name == "learning_rate" and not value.keys() & {"end", "end_fraction"}:
        return value  # A PowerSchedule.
    try:
        return LinearSchedule(**vars(_LinearScheduleConfig.from_mapping(value)))
    except ValueError as error:
        raise ValueError(f"in the schedule of {name}: {error}") from None
