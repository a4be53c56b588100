"""Gymnasium environments and wrappers. Importing this registers the `klr_rl/` ids."""

__lazy_modules__ = [
    "klr_rl.envs.factory",
    "klr_rl.envs.plotting",
    "klr_rl.envs.tasks.pomdp",
    "klr_rl.envs.tasks.tabular",
    "klr_rl.envs.wrappers.history",
    "klr_rl.envs.wrappers.noise",
    "klr_rl.envs.wrappers.parameters",
    "klr_rl.envs.wrappers.returns",
]

import gymnasium as gym

from klr_rl.envs.factory import make_env
from klr_rl.envs.plotting import draw_grid
from klr_rl.envs.tasks.pomdp import POMDPEnv
from klr_rl.envs.tasks.tabular import TabularEnv, with_exploring_starts
from klr_rl.envs.wrappers.history import ObserveHistory
from klr_rl.envs.wrappers.noise import ActionNoise, ActionSlip, FlagCatastrophe, RareShock
from klr_rl.envs.wrappers.parameters import ResampleParameters, ShiftParameters
from klr_rl.envs.wrappers.returns import ObserveReturn

__all__ = [
    "ActionNoise",
    "ActionSlip",
    "FlagCatastrophe",
    "ObserveHistory",
    "ObserveReturn",
    "POMDPEnv",
    "RareShock",
    "ResampleParameters",
    "ShiftParameters",
    "TabularEnv",
    "draw_grid",
    "make_env",
    "with_exploring_starts",
]

for _name, _entry_point, _time_limit in [
    ("Tabular-v0", "tabular:TabularEnv", 200),
    ("HazardGrid-v0", "hazard_grid:HazardGridEnv", 100),
    ("CatastropheChain-v0", "tables:CatastropheChainEnv", 100),
    ("RandomTable-v0", "tables:RandomTableEnv", 50),
    ("Prospector-v0", "tables:ProspectorEnv", 100),
    ("POMDP-v0", "pomdp:POMDPEnv", 200),
    ("Tiger-v0", "pomdp:TigerEnv", 200),
    ("LQG-v0", "lqg:LQGEnv", 20),
    ("Trading-v0", "trading:TradingEnv", None),
    ("IcyRoad-v0", "icy_road:IcyRoadEnv", None),
    ("Warehouse-v0", "warehouse:WarehouseEnv", None),
    ("Wear-v0", "benchmark.embedded:WearEnv", 200),
    ("Inventory-v0", "benchmark.embedded:InventoryEnv", 200),
    ("Queue-v0", "benchmark.embedded:QueueEnv", 200),
    ("Reservoir-v0", "benchmark.embedded:ReservoirEnv", 200),
    ("Throttle-v0", "benchmark.embedded:ThrottleEnv", 200),
    ("Harvest-v0", "benchmark.embedded:HarvestEnv", 200),
    ("Portfolio-v0", "benchmark.contextual:PortfolioEnv", 200),
    ("Underwriting-v0", "benchmark.contextual:UnderwritingEnv", 200),
]:
    gym.register(
        f"klr_rl/{_name}", f"{__name__}.tasks.{_entry_point}", max_episode_steps=_time_limit
    )
gym.register("klr_rl/Log-v0", "klr_rl.datasets.dataset:LogEnv", disable_env_checker=True)
