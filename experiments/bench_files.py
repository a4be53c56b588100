"""Time saving and loading a full replay buffer beside SB3's SAC, and each command's start-up.

python experiments/bench_files.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3 import SAC

from klr_rl import KLAC
from klr_rl.cli.dispatch import COMMANDS

ENV = "HalfCheetah-v5"
SIZES = (100_000, 1_000_000)


def measure_seconds(action, repeats=5):
    readings = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        readings.append(time.perf_counter() - started)
    return f"{statistics.median(readings):.2f}"


def build_filled_agent(cls, size):
    agent = cls("MlpPolicy", ENV, buffer_size=size, device="cpu")
    buffer, rng = agent.replay_buffer, np.random.default_rng(0)
    for array in buffer.storage.iterate_arrays() if cls is KLAC else vars(buffer).values():
        if isinstance(array, np.ndarray):
            array[:] = rng.random(array.shape)
    buffer.added_count, buffer.full = size, True
    return agent


def time_buffers(directory):
    print(f"| Buffer on {ENV} | Agent | MB | Save, s | Load, s |\n| --- | --- | --- | --- | --- |")
    for size in SIZES:
        for cls in (KLAC, SAC):
            agent, path = build_filled_agent(cls, size), directory / "buffer.pkl"
            save = measure_seconds(partial(agent.save_replay_buffer, path))
            load = measure_seconds(partial(agent.load_replay_buffer, path))
            print(
                f"| {size:,} | {cls.__name__} | {path.stat().st_size / 1e6:.0f} | {save} | {load} |"
            )


def time_commands(directory):
    print("\n| Command | Seconds |\n| --- | --- |")
    helps = [f"{name} --help" for name in COMMANDS]
    for command in ["--help", *helps, "solve FrozenLake-v1", "train CartPole-v1 --steps 1"]:
        argv = [sys.executable, "-m", "klr_rl", *command.split()]
        run = partial(subprocess.run, argv, cwd=directory, check=True, capture_output=True)
        print(f"| `klr {command}` | {measure_seconds(run, 3)} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        time_buffers(Path(directory))
        time_commands(Path(directory))
