"""Seconds of each feature in Python and as a command, at a usual size and at ten times that.

python experiments/bench_features.py [FEATURE ...]

A command's time includes its imports and the files that it writes. A Python call is timed after a
first one at the usual size, which imports and compiles.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from harness import print_table

from klr_rl import KLAC, KLPO, KLQ, TransitionDataset, load, solve
from klr_rl.envs import ObserveReturn, make_env
from klr_rl.exact import read_csv, read_pomdp
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.recording import RandomPolicy, record_dataset

ACTION_COUNT, OUTCOME_COUNT, OBSERVATION_COUNT = 4, 5, 21
make_pendulum = partial(make_env, "Pendulum-v1")


class Feature(NamedTuple):
    size: int
    unit: str
    call: Callable[[Any], Any]
    command: str  # {} is the call's argument.
    prepare: Callable[[int], Any] = int  # That argument, from the size.


def sample_outcomes(state_count: int) -> list[tuple[int, int, int, float]]:
    """The state, action, next state and reward of equally likely outcomes."""
    rng = np.random.default_rng(0)
    return [
        (state, action, int(next_state), round(rng.normal(), 2))
        for state, action in np.ndindex(state_count, ACTION_COUNT)
        for next_state in rng.choice(state_count, OUTCOME_COUNT, replace=False)
    ]


@cache
def write_table(state_count: int) -> str:
    rows = (f"{s},{a},{t},{1 / OUTCOME_COUNT},{r}\n" for s, a, t, r in sample_outcomes(state_count))
    path = Path(f"{state_count}.csv")
    path.write_text("state,action,next_state,probability,reward\n" + "".join(rows))
    return path.name


def write_pomdp(state_count: int) -> str:
    lines = [f"discount: 0.95\nvalues: reward\nstates: {state_count}\nactions: {ACTION_COUNT}"]
    lines.append(f"observations: {OBSERVATION_COUNT}")
    for state, action, next_state, reward in sample_outcomes(state_count):
        lines.append(f"T: {action} : {state} : {next_state} {1 / OUTCOME_COUNT}")
        lines.append(f"R: {action} : {state} : {next_state} : * {int(reward > 1)}")
    for state in range(state_count):
        lines += [f"O: * : {state} : {(state + i) % OBSERVATION_COUNT} 0.5" for i in (0, 1)]
    Path("model.pomdp").write_text("\n".join(lines))
    return "model.pomdp"


def write_log(row_count: int) -> str:
    record_dataset(RandomPolicy(make_pendulum(), 0), make_pendulum, row_count).save("log.csv")
    return "log.csv"


def write_agent(width: int) -> str:
    KLAC("MlpPolicy", make_pendulum(), policy_kwargs={"net_arch": [width] * 2}).save("agent.zip")
    return "agent.zip"


def prepare_evaluation(episodes: int) -> int:
    write_agent(64)
    return episodes


def describe_solving(size: int, name: str, value: float, **settings: Any) -> Feature:
    flags = "".join(f" --{key} {x}" for key, x in settings.items())
    return Feature(
        size,
        "states",
        lambda path: solve(read_csv(path), gamma=0.9, **{name: value}, **settings),
        f"solve {{}} --gamma 0.9 --{name} {value}{flags}",
        write_table,
    )


FEATURES = {
    "risk": Feature(
        2000,
        "steps",
        lambda n: KLQ("MlpPolicy", "klr_rl/Wear-v0", lambda_s=-0.03).learn(n),
        "train klr_rl/Wear-v0 --lambda-s -0.03 --steps {}",
    ),
    "large-task": Feature(
        2000,
        "steps",
        lambda n: KLPO("MlpPolicy", "HalfCheetah-v5").learn(n),
        "train HalfCheetah-v5 --agent KLPO --steps {}",
    ),
    "masks": Feature(
        2000, "steps", lambda n: KLQ("MlpPolicy", "Taxi-v4").learn(n), "train Taxi-v4 --steps {}"
    ),
    "cvar": Feature(
        2000,
        "steps",
        lambda n: KLQ(
            "MlpPolicy", ObserveReturn(make_env("klr_rl/Warehouse-v0")), gamma=1, cvar=0.05
        ).learn(n),
        "train klr_rl/Warehouse-v0 --gamma 1 --cvar 0.05 --steps {}",
    ),
    "recurrent": Feature(
        2000,
        "steps",
        lambda n: KLPO("MlpLstmPolicy", "klr_rl/Tiger-v0").learn(n),
        "train klr_rl/Tiger-v0 --agent KLPO --policy MlpLstmPolicy --steps {}",
    ),
    "record": Feature(
        20_000, "rows", write_log, "record random Pendulum-v1 --out command.csv --steps {}"
    ),
    "log": Feature(
        20_000,
        "rows",
        lambda path: KLAC("MlpPolicy", TransitionDataset.from_file(path)).learn(1000),
        "train {} --steps 1000",
        write_log,
    ),
    "evaluate": Feature(
        100,
        "episodes",
        lambda n: play(load("agent.zip"), make_pendulum, n),
        "evaluate agent.zip Pendulum-v1 --episodes {}",
        prepare_evaluation,
    ),
    "export": Feature(
        64,
        "units",
        lambda path: load(path).export("agent.onnx"),
        "export {} --out command.onnx",
        write_agent,
    ),
    "solve-ball": describe_solving(2000, "radius", 0.05),
    "solve-cvar": describe_solving(50, "cvar", 0.2),
    "solve-evar": describe_solving(200, "evar", 0.2),
    "solve-pomdp": Feature(
        60,
        "states",
        lambda path: solve(read_pomdp(path), horizon=3),
        "solve {} --horizon 3",
        write_pomdp,
    ),
}


def measure_seconds(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> str:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return f"{time.perf_counter() - started:.2f}"


def measure_feature(feature: Feature) -> list[str]:
    feature.call(feature.prepare(feature.size))
    calls, commands = [], []
    for size in (feature.size, 10 * feature.size):
        argument = feature.prepare(size)
        argv = [sys.executable, "-m", "klr_rl", *feature.command.format(argument).split()]
        calls.append(measure_seconds(feature.call, argument))
        commands.append(measure_seconds(subprocess.run, argv, check=True, capture_output=True))
    return [f"{feature.size:,} {feature.unit}", *calls, *commands]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(FEATURES))
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        print_table(
            ["Feature", "Size", "Python", "× 10", "Command", "× 10"],
            ([name, *measure_feature(FEATURES[name])] for name in parser.parse_args().parts),
        )
