"""The experiments of `klr demo`."""

from pathlib import Path

import numpy as np

from klr_rl.envs.plotting import draw_grid
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.jobs.budget import train_on_budget
from klr_rl.experiments.peers.peer import PEERS, Peer
from klr_rl.experiments.plan import Training
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.training.progress import OnProgress
from klr_rl.experiments.validation.tabular import Validator
from klr_rl.utils.file_io import open_output

RISK_WEIGHTS = {"averse": -0.5, "neutral": 0.0, "seeking": 0.5}
_GRID = Recipe(env="klr_rl/HazardGrid-v0")


def train_on_grid(
    name: str, steps: int, seed: int, logs: Path, on_progress: OnProgress
) -> tuple[dict[str, float], np.ndarray]:
    """Learned and exact values at the start, with test results, and the learned policy."""
    settings = {"lambda_s": RISK_WEIGHTS[name], "seed": seed}
    result = Validator(Recipe(env=_GRID.env, steps=steps, settings=settings)).run(logs, on_progress)
    episodes, metrics = play(result.agent, _GRID.make_env), result.compute_metrics()
    return {
        "lambda_s": RISK_WEIGHTS[name],
        "learned": float(result.exact.model.start @ result.v),
        "exact": result.exact.start_value,
        "mean_error": metrics["mean_error"],
        "regret": metrics["regret"],
        "mean_return": float(episodes.returns.mean()),
        "catastrophes": float(episodes.catastrophes.mean()),
    }, result.achieved.policy


def save_routes(policies: dict[str, np.ndarray], path: Path) -> None:
    routes = {f"{name} (λs = {RISK_WEIGHTS[name]:g})": p for name, p in policies.items()}
    with _GRID.make_env() as env, open_output(path) as stream:
        grid = env.get_wrapper_attr("grid")
        figure = draw_grid(grid, routes=routes, title="Routes learned by KLQ")
        figure.savefig(stream, format="png", dpi=130)


def train_on_pendulum(name: str, seconds: float, seed: int, logs: Path) -> dict[str, float]:
    """Train for `seconds`, a peer with RL Zoo's settings, and test on 100 episodes."""
    env = "Pendulum-v1"
    learner = Peer.from_zoo(name, env) if name.lower() in PEERS else Recipe(env=env, agent=name)
    training = Training(learner, seed, None, seconds, curve_points=10, curve_episodes=10)
    agent, _ = train_on_budget(training, logs)
    returns = play(agent, learner.make_env, episodes=100).returns
    return {"steps": agent.num_timesteps, "mean_return": float(returns.mean())}
