"""Options that select a recipe and override its values."""

__lazy_modules__ = ["klr_rl.experiments.recipes"]

from dataclasses import dataclass, field, fields, make_dataclass, replace
from typing import Annotated, Any, Literal

from tyro.conf import Suppress, arg

from klr_rl.agents.config.registry import AGENTS, PolicyName
from klr_rl.agents.config.settings import RISK_SETTINGS
from klr_rl.cli.options import PROBLEM_KEYS, CodeNames, Option, ProblemOptions
from klr_rl.cli.parsing import parse_value
from klr_rl.experiments.recipes import Recipe

AgentName: Any = Literal[tuple(AGENTS)]

_SETTINGS_CLASSES = tuple(dict.fromkeys(spec.settings_class for spec in AGENTS.values()))
_TEXT: Any = Annotated[str | None, arg(metavar="VALUE", help_behavior_hint="")]
# Every agent's settings, as text. tyro takes their help from the base classes.
_SettingOptions: Any = make_dataclass(
    "SettingOptions",
    [
        (name, Annotated[None, Suppress] if name in PROBLEM_KEYS else _TEXT, None)
        for name in {field.name: None for cls in _SETTINGS_CLASSES for field in fields(cls)}
    ],
    bases=tuple(sorted(_SETTINGS_CLASSES, key=lambda cls: -len(cls.__mro__))),
    namespace={"__post_init__": lambda self: None},
    frozen=True,
    kw_only=True,
)


@dataclass(kw_only=True)
class RecipeOptions(ProblemOptions):
    agent: Option[AgentName] = None
    """By default KLQ for Discrete actions, KLAC for a Box and KLPO for the rest."""
    steps: Option[int] = None
    """Environment steps of a run (default: the recipe's, or 100000)."""
    callbacks: CodeNames = ()
    """Your own callbacks, written as --wrappers are."""

    def find_recipe(self, source: str, overrides: dict[str, Any], *keys: str) -> Recipe:
        """The recipe of `source` with these settings, the problem and the options `keys`."""
        recipe, overrides = Recipe.find(source).with_agent(self.agent), overrides.copy()
        settings = dict(recipe.settings)
        if self.get_given(*RISK_SETTINGS):  # Each replaces the others.
            settings = {k: v for k, v in settings.items() if k not in RISK_SETTINGS}
        old, new = settings.get("hyperparameters"), overrides.get("hyperparameters")
        if isinstance(old, dict) and isinstance(new, dict):
            overrides["hyperparameters"] = old | new
        return replace(
            recipe,
            env_kwargs=recipe.env_kwargs | self.env_kwargs,
            callbacks=list(self.callbacks) or recipe.callbacks,
            settings=settings | overrides | self.get_problem(),
            **self.get_given("steps", *keys),
        )


@dataclass(kw_only=True)
class TrainingOptions(RecipeOptions):
    n_envs: Option[int] = None
    """Copies of the environment that step together (default: 1)."""
    policy: Option[PolicyName] = None
    """By default it follows the observations. Those with an LSTM are for KLPO."""
    settings: _SettingOptions = field(default_factory=_SettingOptions)
    """Settings of the agent, written as in a recipe."""

    def get_settings(self) -> dict[str, Any]:
        return {k: parse_value(text) for k, text in vars(self.settings).items() if text is not None}
