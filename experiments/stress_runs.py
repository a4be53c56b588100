"""Stress a run: kill it, corrupt its checkpoint, and measure its memory over a long one.

    python experiments/stress_runs.py [--kills 50] [--files 500] [--steps 1000000]

Processes are forked from this one, which has already imported torch. Needs Linux or macOS.
"""

import contextlib
import io
import itertools
import multiprocessing
import random
import sys
import tempfile
import time
import tracemalloc
import warnings
import zipfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

import klr_rl
from klr_rl.agents.checkpoint.archive import CheckpointError, read_archive
from klr_rl.cli import main
from klr_rl.cli.parsing import parse_arguments
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.training.run import TrainingRun
from klr_rl.utils.file_io import PARTIAL_FILES

TASKS = {"KLQ": "CartPole-v1", "KLAC": "Pendulum-v1", "KLPO": "Pendulum-v1"}
OPTIONAL_PARTS = ["replay_buffer", "random_state"]


def build_small_recipe(agent, steps, **settings):
    settings |= {"seed": 100, "lambda_s": -0.1, "batch_size": 32}
    settings["policy_kwargs"] = {"net_arch": [16]}
    if agent != "KLPO":
        settings |= {"learning_starts": 100, "train_freq": 8, "buffer_size": 1000} | settings
    return Recipe(
        env=TASKS[agent],
        agent=agent,
        steps=steps,
        eval_every=1000,
        eval_episodes=2,
        settings=settings,
    )


def start_training(*arguments):
    def train():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            raise SystemExit(main(["train", *map(str, arguments)]))

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def read_saved_steps(directory):
    path = directory / "checkpoint.zip"
    return read_archive(path, "agent")["state"]["counters"]["num_timesteps"] if path.exists() else 0


def kill_until_done(agent, steps, kills, directory, rng):
    """Kill one run up to `kills` times, half of them aimed at a save, and then let it finish."""
    recipe, run, counts = directory / "recipe.toml", directory / "killed", Counter()
    directory.mkdir(parents=True, exist_ok=True)
    recipe.write_text(build_small_recipe(agent, steps).to_toml())
    start_training(recipe, "--out", directory / "whole").join()
    while True:
        arguments = ("--resume", run) if (run / "recipe.toml").exists() else (recipe, "--out", run)
        before, stale = read_saved_steps(run), set(run.glob(PARTIAL_FILES))
        process = start_training(*arguments, "--checkpoint-seconds", 0.02)
        if counts["kills"] == kills:
            process.join()
        elif counts["kills"] % 2:
            process.join(rng.uniform(0, 0.5))
        else:
            while process.is_alive() and read_saved_steps(run) == before:
                time.sleep(0.01)
            while process.is_alive() and not set(run.glob(PARTIAL_FILES)) - stale:
                time.sleep(0.0002)
        before = read_saved_steps(run) if counts["kills"] % 2 else before
        process.kill()
        process.join()
        if process.exitcode >= 0:
            break
        counts["kills"] += 1
        counts["during a save"] += bool(set(run.glob(PARTIAL_FILES)) - stale)
        counts["lost progress"] += read_saved_steps(run) < before
    counts["runs"] += 1
    counts["runs that ended bit for bit as if never killed"] += process.exitcode == 0 and all(
        (run / name).read_bytes() == (directory / "whole" / name).read_bytes()
        for name in ("agent.zip", "best.zip")
    )
    return counts


def serialize_agent(agent):
    stream = io.BytesIO()
    agent.save(stream, include=OPTIONAL_PARTS)
    return stream.getvalue()


def zip_members(members, compression=zipfile.ZIP_STORED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


def corrupt_checkpoint(content, rng):
    """A checkpoint that was cut, overwritten, or unzipped, edited and zipped again."""
    data, kind = bytearray(content), rng.randrange(7)
    # Half of the corruption falls on the last kilobyte, where the zip keeps its directory.
    index = rng.randrange(rng.choice([0, len(data) - 1000]), len(data))
    if kind == 0:
        del data[index:]
    elif kind == 1:
        data[index] ^= 1 << rng.randrange(8)
    elif kind == 2:
        data[index : index + 8] = rng.choice([bytes(8), b"\xff" * 8, rng.randbytes(8)])
    elif kind == 3:
        data[index : index + rng.randrange(64)] = rng.randbytes(rng.randrange(64))
    else:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: bytearray(archive.read(name)) for name in archive.namelist()}
        name = rng.choice(list(members))
        if kind == 4:
            del members[name]
        elif kind == 5:
            members[name][rng.randrange(len(members[name]))] = rng.choice(b'0123456789{}",')
        return zip_members(members, zipfile.ZIP_DEFLATED)
    return bytes(data)


def load_corrupted(count, rng):
    """The result of loading each file, and the most seconds and bytes that a load took."""
    agents = [build_small_recipe(agent, 1).build().learn(300) for agent in TASKS]
    originals = [serialize_agent(agent) for agent in agents]
    expected = [serialize_agent(klr_rl.load(io.BytesIO(content))) for content in originals]
    counts, seconds, memory = Counter(), 0.0, 0
    for index in itertools.islice(itertools.cycle(range(len(agents))), count):
        stream = io.BytesIO(corrupt_checkpoint(originals[index], rng))
        tracemalloc.start()
        started = time.process_time()
        try:
            is_right = serialize_agent(klr_rl.load(stream)) == expected[index]
            counts["the right agent" if is_right else "a wrong agent"] += 1
        except CheckpointError:
            counts["a clear error"] += 1
        seconds = max(seconds, time.process_time() - started)
        memory = max(memory, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return counts, seconds, memory


def measure_memory(agent, steps, directory):
    """The resident megabytes of `klr train`, at each tenth of a run whose buffer fills early."""
    readings, process = {}, psutil.Process()
    recipe = replace(build_small_recipe(agent, steps), eval_every=50_000, n_envs=16)
    if agent != "KLPO":
        recipe = recipe.with_settings(buffer_size=50_000, train_freq=4)
    else:
        recipe = recipe.with_settings(n_epochs=1, batch_size=256)

    def record_memory(done):
        readings.setdefault(done * 10 // steps, process.memory_info().rss / 1e6)

    if (
        stopped_by := TrainingRun.start(recipe, directory)
        .train(on_progress=record_memory)
        .stopped_by
    ):
        raise SystemExit(128 + stopped_by)
    return [readings[tenth] for tenth in sorted(readings) if tenth]


@dataclass
class Args:
    """0 leaves a check out."""

    kills: int = 50
    files: int = 500
    steps: int = 1_000_000
    agents: tuple[str, ...] = tuple(TASKS)
    """Whose memory to watch."""


def check_kills(kills, directory):
    rng, counts = random.Random(100), Counter()
    agents = itertools.cycle(TASKS)
    while kill_count := min(kills - counts["kills"], 9):
        counts.update(
            kill_until_done(next(agents), 6000, kill_count, directory / str(counts["runs"]), rng)
        )
    return format_counts(counts)


def format_counts(counts):
    return ", ".join(f"{name}: {count}" for name, count in counts.items())


def print_report(args, directory):
    print("| Check | Result |\n| --- | --- |")
    if args.kills:
        print(f"| Kills | {check_kills(args.kills, directory)} |", flush=True)
    if args.files:
        counts, seconds, memory = load_corrupted(args.files, random.Random(100))
        counts.setdefault("a wrong agent", 0)
        worst = f"at most {seconds:.2f} s and {memory / 1e6:.1f} MB"
        print(f"| Damaged files | {format_counts(counts)}; {worst} |")
    for agent in args.agents if args.steps else ():
        readings = " ".join(
            f"{rss:.0f}" for rss in measure_memory(agent, args.steps, directory / agent)
        )
        print(f"| {agent}'s MB at each tenth of {args.steps:,} steps | {readings} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # Runs this short end short of their risk weight.
    with tempfile.TemporaryDirectory() as directory:
        print_report(parse_arguments(Args, sys.argv[1:], "stress_runs.py"), Path(directory))
