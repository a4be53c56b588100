"""Our agents and their peers, as the benchmarks and the final scores set them up.

SBX runs in the Python 3.14 environment that `make bench` creates, with this file as its script.
"""

import importlib
import inspect
import json
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache, partial, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

SBX_PYTHON = Path(sys.prefix, "sbx/bin/python")
LIBRARIES = {"klr": "klr_rl", "sb3": "stable_baselines3", "sbx": "sbx"}
COUNTERPARTS = {"KLAC": "SAC", "KLQ": "DQN", "KLPO": "PPO"}


def dispatch_by_library(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` in SBX_PYTHON if library="sbx". Its keywords and result must be JSON data."""

    @wraps(function)
    def dispatch(**keywords: Any) -> Any:
        if keywords["library"] != "sbx" or find_spec("sbx"):
            return function(**keywords)
        worker = start_sbx_worker()
        request = [Path(inspect.getfile(function)).stem, function.__name__, keywords]
        print(json.dumps(request), file=worker.stdin, flush=True)
        if not (response := worker.stdout.readline()):
            raise RuntimeError(f"the SBX worker exited with status {worker.wait()}")
        return json.loads(response)

    return dispatch


@cache
def start_sbx_worker() -> Any:
    """One worker for each calling process. It exits when its standard input closes."""
    if not SBX_PYTHON.exists():
        raise FileNotFoundError(f"{SBX_PYTHON} does not exist: run `make bench`")
    pipe = subprocess.PIPE
    return subprocess.Popen([SBX_PYTHON, __file__], stdin=pipe, stdout=pipe, text=True)


def serve_requests() -> None:
    warnings.simplefilter("ignore")
    for module, name, keywords in map(json.loads, sys.stdin):
        with redirect_stdout(sys.stderr):
            result = getattr(importlib.import_module(module), name)(**keywords)
        print(json.dumps(result), flush=True)


def import_algorithm(library: str, name: str) -> type:
    return getattr(importlib.import_module(LIBRARIES[library]), name)


def set_up_agent(
    task: str, library: str, name: str, **changes: Any
) -> tuple[Callable[..., Any], Callable[[], Any]]:
    """What builds the agent, and what makes its environment. A peer has RL Zoo's settings."""
    from klr_rl.experiments.peers import Peer
    from klr_rl.experiments.recipes import Recipe

    if library == "klr":
        recipe = Recipe(env=task, agent=name, n_envs=8 if name == "KLPO" else 1)  # type: ignore[arg-type]
        return recipe.build, recipe.make_env
    peer = Peer.from_zoo("SAC" if name in ("CrossQ", "TQC") else name, task, **changes)
    return partial(peer.build, import_algorithm(library, name)), peer.make_env


if __name__ == "__main__":
    serve_requests()
