"""Learning from logs: accuracy, the intervals' coverage, control beside d3rlpy, and loading.

OMP_NUM_THREADS=1 python experiments/logs.py [tables] [boxes] [control] [loading] [--tasks ID,...]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from accuracy import TABLES
from harness import parse_options, print_table, run_cases

from klr_rl import KLAC, KLQ, TransitionDataset, evaluate, solve, solve_lqg
from klr_rl.envs import make_env
from klr_rl.experiments.evaluation import play
from klr_rl.experiments.recording import RandomPolicy, record_dataset
from klr_rl.risk import cvar

ROWS, UPDATES = 100_000, 10_000
# About two minutes each, which is over three times what our agents take.
PEER_UPDATES = {"IQL": 5000, "CQL": 1000, "DiscreteCQL": 15_000}
D3RLPY_PYTHON = Path(sys.prefix, "d3rlpy/bin/python")
TABLE_WEIGHTS = {"FrozenLake": [-3], "Slippery Cliff": [-0.1], "Random table": [-1, 0, 1]}
BOX_WEIGHTS = {
    "LQG": [-0.3, 0, 0.3],
    "Inventory": [-0.06, 0.3],
    "Queue": [0],
    "Reservoir": [-0.08],
    "Throttle": [-0.08, 0.08],
    "Harvest": [0],
}
# The training steps of the weak and of the medium logging policy, and the averse weight.
CONTROL = {
    "Pendulum-v1": (1000, 600, 0),
    "Hopper-v5": (6000, 14_000, 0),
    "HalfCheetah-v5": (11_000, 6000, 0),
    "klr_rl/IcyRoad-v0": (0, 600, -0.2),
    "klr_rl/Queue-v0": (0, 3000, -0.06),
}
FIELDS = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"


class Behavior:
    """`function` of a batch of observations. `noise` is a Gaussian's standard deviation, or with
    `action_count` the probability of a random action."""

    def __init__(
        self, function: Any, noise: Any = 0.0, seed: int = 0, action_count: int | None = None
    ) -> None:
        self.function, self.noise, self.action_count = function, noise, action_count
        self.rng = np.random.default_rng(seed)

    def predict(self, observation: Any, **_: Any) -> Any:
        actions = np.asarray(self.function(observation))
        if self.action_count is None:
            return actions + self.noise * self.rng.standard_normal(actions.shape), None
        random_actions = self.rng.integers(self.action_count, size=actions.shape)
        return np.where(self.rng.random(actions.shape) < self.noise, random_actions, actions), None


def record_random_log(make: Any, seed: int, rows: int = ROWS) -> TransitionDataset:
    return record_dataset(RandomPolicy(make(), seed), make, rows, seed=seed * rows)


def measure_table(table: str, lambda_s: float, seed: int) -> dict[str, float]:
    """Q's error, and whether the intervals cover the policy's exact value and risk."""
    env, env_kwargs, gamma, lambda_p = TABLES[table]
    make = partial(make_env, env, exploring_starts=True, **env_kwargs)
    log, problem = (
        record_random_log(make, seed),
        {"gamma": gamma, "lambda_p": lambda_p, "lambda_s": lambda_s},
    )
    agent, states = (
        KLQ("MlpPolicy", log, seed=seed, **problem).learn(UPDATES),
        np.unique(log.observations),
    )
    exact = solve(make(), **problem).q[states]
    actions = agent.predict(np.arange(log.observation_space.n), deterministic=True)[0]
    values = {
        k: evaluate(make(), actions, gamma=gamma, lambda_s=x).start_value
        for k, x in (("value", 0), ("risk", lambda_s))
    }
    metrics = agent.evaluate_log()
    hits = [metrics[f"{key}_low"] <= x <= metrics[f"{key}_high"] for key, x in values.items()]
    return {
        "error": float(abs(agent.q_values(states) - exact).mean() / np.ptp(exact)),
        "coverage": float(np.mean(hits)),
    }


def measure_box(task: str, lambda_s: float, seed: int, **settings: Any) -> dict[str, float]:
    """V's error at the logged states, and whether the interval covers the policy's exact risk."""
    make = partial(make_env, f"klr_rl/{task}-v0")
    core, coverage = make().unwrapped, np.nan
    problem = {"gamma": getattr(core, "gamma", 0.9), "lambda_p": 2.0, "lambda_s": lambda_s}
    if task == "LQG":  # The solver's default baseline is N(0, I).
        log = record_dataset(
            Behavior(lambda x: np.zeros((len(x), 1)), 1.0, seed), make, ROWS, seed=seed * ROWS
        )
        states = np.linspace(-1, 1, 21)[:, None]
        exact = solve_lqg(**core.system, **problem).values(states)
    else:
        log, states = record_random_log(make, seed), core.test_observations[core.start_state, None]
        exact = solve(core.model, **problem).start_value
    cls = KLAC if isinstance(log.action_space, gym.spaces.Box) else KLQ
    agent = cls("MlpPolicy", log, seed=seed, **problem, **settings).learn(UPDATES)
    if task != "LQG":
        actions, metrics = (
            agent.predict(core.test_observations, deterministic=True)[0],
            agent.evaluate_log(),
        )
        risk = core.evaluate_actions(actions, core.gamma, lambda_s)[core.start_state]
        coverage = float(metrics["risk_low"] <= risk <= metrics["risk_high"])
    return {"error": float(abs(agent.values(states) / exact - 1).mean()), "coverage": coverage}


def score_policy(policy: Any, env: str) -> str:
    is_risky = bool(CONTROL[env][2])
    returns = play(policy, partial(make_env, env), 1000 if is_risky else 10).returns
    return f"{returns.mean():.4g}" + f" ({cvar(returns):.3g})" * is_risky


def train_peer(algorithm: str, log: TransitionDataset, env: str, seed: int) -> str:
    def predict(observations: np.ndarray) -> Any:
        print(observations.tolist(), file=peer.stdin, flush=True)
        return json.loads(peer.stdout.readline())

    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        arrays = {name: getattr(log, name) for name in FIELDS[:3]}
        np.savez(file.name, terminals=log.terminated, timeouts=log.truncated, **arrays)
        script = Path(__file__).with_name("d3rlpy_peer.py")
        arguments = algorithm, PEER_UPDATES[algorithm], seed, file.name
        command = list(map(str, [D3RLPY_PYTHON, script, *arguments]))
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            seconds = float(peer.stdout.readline())
            policy = Behavior(predict, action_count=getattr(log.action_space, "n", None))
            return f"{algorithm} {score_policy(policy, env)} in {seconds:.0f} s"


def record_control_logs(cls: Any, env: str, seed: int) -> dict[str, TransitionDataset]:
    """Logging policies add noise of a tenth of the actions' range, or act at random 1 time in 4."""
    teacher, logs = cls("MlpPolicy", env, seed=seed), {}
    count = getattr(teacher.action_space, "n", None)
    noise = 0.25 if count else 0.2 * teacher.action_space.high
    behavior = Behavior(lambda x: teacher.predict(x, deterministic=True)[0], noise, seed, count)
    for name, steps in zip(("weak", "medium"), CONTROL[env], strict=False):
        teacher.learn(steps, reset_num_timesteps=False)
        logs[name] = record_dataset(behavior, partial(make_env, env), ROWS // 2, seed=seed * ROWS)
    arrays = {key: np.concatenate([getattr(x, key) for x in logs.values()]) for key in FIELDS}
    mixed = TransitionDataset(
        observation_space=teacher.observation_space, action_space=teacher.action_space, **arrays
    )
    return logs | {"mixed": mixed}


def measure_control(env: str, seed: int) -> list[list[str]]:
    is_discrete = isinstance(make_env(env).action_space, gym.spaces.Discrete)
    cls, peers = (KLQ, ["DiscreteCQL"]) if is_discrete else (KLAC, ["IQL", "CQL"])
    rows = []
    for name, log in record_control_logs(cls, env, seed).items():
        started = time.process_time()
        agent = cls("MlpPolicy", log, seed=seed).learn(UPDATES)
        seconds = time.process_time() - started
        cells = [
            f"{log.episode_returns.mean():.4g}",
            f"{score_policy(agent, env)} in {seconds:.0f} s",
        ]
        agent.set_env(make_env(env))
        cells += [score_policy(agent.learn(2000), env), "", ""]
        if name == "mixed":
            cells[-1] = ", ".join(train_peer(peer, log, env, seed) for peer in peers)
            if weight := CONTROL[env][2]:
                averse = cls("MlpPolicy", log, lambda_s=weight, seed=seed).learn(UPDATES)
                cells[-2] = score_policy(averse, env)
        rows.append([env, name, *cells])
    return rows


def measure_loading(path: str, seed: int) -> list[str]:
    """In a process of its own, so that the peak is this file's."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    count = len(TransitionDataset.from_file(path))
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [
        Path(path).suffix,
        f"{count:,}",
        f"{time.process_time() - started:.1f}",
        f"{growth / 1e3:,.0f}",
    ]


def write_files(directory: str, seed: int) -> list[str]:
    log, paths = record_random_log(partial(make_env, "CartPole-v1"), seed), []
    for copies in (10, 100):
        arrays = {key: np.concatenate([getattr(log, key)] * copies) for key in FIELDS}
        large = TransitionDataset(
            observation_space=log.observation_space, action_space=log.action_space, **arrays
        )
        for suffix in ("csv", "parquet"):
            large.save(path := f"{directory}/{copies}.{suffix}")
            paths.append(path)
    return paths


if __name__ == "__main__":
    args = parse_options(
        __doc__, ["tables", "boxes", "control", "loading"], tasks=",".join(CONTROL)
    )
    for part, function, key, weights in [
        ("tables", measure_table, "table", TABLE_WEIGHTS),
        ("boxes", measure_box, "task", BOX_WEIGHTS),
    ]:
        if part in args.parts:
            pairs = [(name, weight) for name in weights for weight in weights[name]]
            results = run_cases([(function, {key: x, "lambda_s": w}) for x, w in pairs], args)
            rows = []
            for pair, runs in zip(pairs, results, strict=True):
                errors, hits = ([run[name] for run in runs] for name in ("error", "coverage"))
                rows.append(
                    [*pair, f"{np.mean(errors):.1%} ({max(errors):.1%})", f"{np.mean(hits):.0%}"]
                )
            print_table(["Task", "lambda_s", "Error", "Intervals that cover"], rows)
    args.seeds = 1
    if "control" in args.parts:
        results = run_cases(
            [(measure_control, {"env": env}) for env in args.tasks.split(",")], args
        )
        header = ["Task", "Log", "Its mean", "Ours", "After 2,000 steps online", "Averse", "Peers"]
        print_table(header, [row for runs in results for row in runs[0]])
    if "loading" in args.parts:
        with tempfile.TemporaryDirectory() as directory:
            paths = run_cases([(write_files, {"directory": directory})], args)[0][0]
            results = run_cases([(measure_loading, {"path": path}) for path in paths], args)
        print_table(["File", "Rows", "CPU seconds", "Peak MB"], [runs[0] for runs in results])
