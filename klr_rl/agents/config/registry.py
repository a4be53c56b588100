"""The one list of agents, which checkpoints, recipes, studies and commands all read."""

import pkgutil
from typing import Any, Literal, NamedTuple, get_args

from gymnasium import Space, spaces

from klr_rl.agents.config.settings import OffPolicySettings, OnPolicySettings, Settings

PolicyName = Literal[
    "MlpPolicy",
    "CnnPolicy",
    "MultiInputPolicy",
    "MlpLstmPolicy",
    "CnnLstmPolicy",
    "MultiInputLstmPolicy",
]
POLICY_NAMES = get_args(PolicyName)


class AgentSpec(NamedTuple):
    entry_point: str  # Imported on first use, since an agent needs torch.
    settings_class: type[Settings]
    action_spaces: tuple[type[Space], ...]


_DISCRETE = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
AGENTS = {
    "KLQ": AgentSpec("klr_rl.agents.algorithms.klq:KLQ", OffPolicySettings, _DISCRETE),
    "KLAC": AgentSpec("klr_rl.agents.algorithms.klac:KLAC", OffPolicySettings, (spaces.Box,)),
    "KLPO": AgentSpec(
        "klr_rl.agents.algorithms.klpo:KLPO",
        OnPolicySettings,
        (*_DISCRETE, spaces.Box, spaces.Dict, spaces.Tuple),
    ),
}


def get_agent_class(name: str) -> Any:
    return pkgutil.resolve_name(AGENTS[name].entry_point)


def get_agent_name(agent_class: type) -> str:
    """The registered name of `agent_class`, or of its nearest registered base class."""
    return next(base.__name__ for base in agent_class.__mro__ if base.__name__ in AGENTS)


def get_default_agent(action_space: Space, policy: str | None = None) -> str:
    if "Lstm" in (policy or ""):
        return "KLPO"
    if isinstance(action_space, spaces.Discrete):
        return "KLQ"
    return "KLAC" if isinstance(action_space, spaces.Box) else "KLPO"
