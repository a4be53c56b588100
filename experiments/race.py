"""The CPU time that an agent takes to reach a peer's final score."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from klr_rl.experiments.evaluation import play

Curve = list[tuple[float, float]]
COLUMNS = ["Peer's score", "Its seconds", "Our seconds to it", "Our final score", "Its range"]


def train_curve(
    agent: Any, make: Callable[[], Any], steps: int, test_count: int, episodes: int
) -> Curve:
    """The CPU seconds of training so far, and the mean return, at evenly spaced tests."""
    curve: Curve = []
    started = time.process_time()

    def append_test() -> None:
        nonlocal started
        seconds = time.process_time() - started
        curve.append((seconds, play(agent, make, episodes).returns.mean()))
        started = time.process_time() - seconds

    def on_step(*_: Any) -> bool:
        if steps > agent.num_timesteps > steps * (len(curve) + 1) / test_count:
            append_test()
        return True

    agent.learn(steps, on_step)
    append_test()
    return curve


def format_race(peer: list[Curve], own: list[Curve]) -> list[str]:
    """Medians over the seeds, in the order of COLUMNS."""
    seconds, target = np.median([curve[-1] for curve in peer], axis=0)
    times = [next((t for t, score in curve if score >= target), math.inf) for curve in own]
    scores = [curve[-1][1] for curve in own]
    cells = [f"{x:,.4g}" for x in (target, seconds, np.median(times), np.median(scores))]
    return [*cells, f"{min(scores):,.4g} to {max(scores):,.4g}"]
