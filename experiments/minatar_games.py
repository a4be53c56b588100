"""KLQ and KLPO on MinAtar (Young and Tian, arXiv 1903.03176), against DQN and PPO.

OMP_NUM_THREADS=1 python experiments/minatar_games.py [GAME ...]
"""

from functools import partial
from typing import Any

import gymnasium as gym
import torch
from harness import parse_options, print_table, run_cases
from minatar.gym import BaseEnv
from race import COLUMNS, Curve, format_race, train_curve
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from klr_rl import KLPO, KLQ

GAMES = ("breakout", "space_invaders", "asterix")
STEPS, TEST_COUNT, TEST_EPISODES = 102_400, 10, 30


class PaperExtractor(BaseFeaturesExtractor):
    """The paper's convolution, below a hidden layer of 128 units."""

    def __init__(self, space: Any) -> None:
        super().__init__(space, 16 * 8 * 8)
        self.convolution = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.convolution(x.permute(0, 3, 1, 2)).relu().flatten(1)


NETWORK = {"features_extractor_class": PaperExtractor, "net_arch": [128]}
PEER_SETTINGS: dict[type, dict[str, Any]] = {
    DQN: {"learning_rate": 5e-4, "learning_starts": 5000, "target_update_interval": 1000},
    PPO: {"learning_rate": 1e-3, "n_steps": 128, "batch_size": 256, "n_epochs": 4},
}


def make_game(game: str) -> gym.Env:
    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 2500)


def measure_curve(game: str, cls: type, **settings: Any) -> Curve:
    make, is_peer = partial(make_game, game), cls in PEER_SETTINGS
    if is_peer:
        settings |= PEER_SETTINGS[cls] | {"policy_kwargs": NETWORK}
    agent = cls("MlpPolicy", make_vec_env(make, 8 if cls in (PPO, KLPO) else 1), **settings)
    return train_curve(agent, make, STEPS, 1 if is_peer else TEST_COUNT, TEST_EPISODES)


if __name__ == "__main__":
    args, rows = parse_options(__doc__, GAMES, seeds=3), []
    for game in args.parts:
        for pair in ((DQN, KLQ), (PPO, KLPO)):
            results = run_cases([(measure_curve, {"game": game, "cls": x}) for x in pair], args)
            rows.append([game, f"{pair[1].__name__} / {pair[0].__name__}", *format_race(*results)])
    print_table(["Game", "Agents", *COLUMNS], rows)
