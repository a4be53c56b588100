"""Runs an experiment's cases over seeds, keeps each result, and prints a Markdown table."""

import argparse
import hashlib
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from importlib.metadata import distributions
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

FIRST_SEED = 100  # The defaults were tuned on seeds below 20.
Case = tuple[Callable[..., Any], dict[str, Any]]


def parse_options(
    description: str | None, parts: Iterable[str], **extra: Any
) -> argparse.Namespace:
    """The command line. Each of `extra` becomes a flag with that default."""
    parser, names = argparse.ArgumentParser(description=description), list(parts)
    parser.add_argument("parts", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--out", type=Path, default="runs/figures", help="finished runs go here")
    defaults = {"seeds": 5, "first_seed": FIRST_SEED, "jobs": os.cpu_count()}
    for name, default in (defaults | extra).items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    return parser.parse_args()


def run_cases(cases: Sequence[Case], args: argparse.Namespace) -> list[list[Any]]:
    """For each case, its result at each seed. A stored result is reused if the code is equal."""
    # Not at the top: SBX's Python 3.14 has no lazy imports, so torch would load untimed.
    from klr_rl.experiments.jobs.pool import open_pool

    args.out.mkdir(parents=True, exist_ok=True)
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    code = {function: hash_code(function) for function in dict(cases)}
    jobs = [
        (function, keywords | {"seed": s}, args.out, code[function])
        for s in seeds
        for function, keywords in cases
    ]
    with open_pool(args.jobs, {}, start_method="fork", max_tasks=1) as pool:
        futures = [pool.schedule(_run_cached, job) for job in jobs]
        wait(futures)  # The other jobs finish, and are cached, before a failure is raised.
    results = [future.result() for future in futures]
    return [results[index :: len(cases)] for index in range(len(cases))]


def hash_code(function: Callable[..., Any]) -> str:
    """Changes with klr_rl, the scripts beside `function`, Python and every installed library."""
    paths = sorted(Path(inspect.getfile(inspect.unwrap(function))).parent.glob("*.py"))
    for root in getattr(find_spec("klr_rl"), "submodule_search_locations", ()):
        paths += sorted(path for path in Path(root).rglob("*") if "__pycache__" not in path.parts)
    files = [(p.name, hashlib.sha256(p.read_bytes()).hexdigest()) for p in paths if p.is_file()]
    roots = [*sys.path, *map(str, Path(sys.prefix).glob("sbx/lib/*/site-packages"))]  # SBX's too.
    libraries = sorted(
        {f"{library.name}=={library.version}" for library in distributions(path=roots)}
    )
    return hashlib.sha256(
        repr((function.__module__, files, libraries, sys.version)).encode()
    ).hexdigest()


def _run_cached(
    function: Callable[..., Any], keywords: dict[str, Any], output_directory: Path, code: str
) -> Any:
    key = hashlib.sha256(repr((code, sorted(keywords.items()))).encode()).hexdigest()[:16]
    path = output_directory / f"{function.__name__}-{key}.json"
    if not path.exists():
        warnings.simplefilter("ignore")
        text = json.dumps({"case": repr(keywords), "result": function(**keywords)})
        path.with_suffix(".partial").write_text(text)
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())["result"]


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
