"""`klr solve`: solve a tabular model exactly."""

__lazy_modules__ = [
    "klr_rl.cli.output",
    "klr_rl.cli.pomdp_output",
    "klr_rl.envs.factory",
    "klr_rl.envs.plotting",
    "klr_rl.envs.tasks.hazard_grid",
    "klr_rl.exact",
    "klr_rl.exact.io.export",
    "klr_rl.exact.io.grid_map",
    "klr_rl.exact.solvers.solve",
    "klr_rl.objective",
    "klr_rl.utils.file_io",
    "klr_rl.utils.json_io",
    "klr_rl.utils.text_io",
]

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tyro.conf import Positional

from klr_rl.cli.options import Floats, Option, ProblemOptions, Switch
from klr_rl.cli.output import escape_label, print_json, print_table
from klr_rl.cli.pomdp_output import report_solution
from klr_rl.envs.factory import make_env, resolve_source
from klr_rl.envs.plotting import draw_grid
from klr_rl.envs.tasks.hazard_grid import get_grid
from klr_rl.exact import Solution, TailSolution, discounted_weights, solve
from klr_rl.exact.io.export import (
    build_solution_record,
    build_tail_record,
    iterate_model_rows,
    iterate_solution_rows,
    iterate_tail_rows,
)
from klr_rl.exact.io.grid_map import ACTIONS, Grid
from klr_rl.exact.solvers.solve import find_pomdp
from klr_rl.objective import Objective
from klr_rl.utils.file_io import check_replaceable, open_output
from klr_rl.utils.json_io import format_json
from klr_rl.utils.text_io import write_csv

_MAX_PRINTED_GRID_SIZE = 60
_ARROWS = "←↓→↑"


@dataclass(kw_only=True)
class Args(ProblemOptions):
    """Solve a tabular model exactly, and show its values and policy.

    By default gamma is 0.99 or a POMDP's own, lambda_p is inf and lambda_s is 0.
    """

    model: Positional[str]
    """An environment id, a transition table (.csv, .tsv), a text map (.txt) or a .pomdp file."""
    baseline: Floats = ()
    """The baseline's probability of each action. Uniform by default."""
    ambiguity: Option[str] = None
    """The kind of set that --radius bounds: kl (the default), chi2, tv or cvar."""
    evar: Option[float] = None
    """Maximize the entropic value-at-risk at this fraction."""
    whole_return: Switch = False
    """With --horizon, take the risk of the whole discounted return, not the nested risk."""
    tol: Option[float] = None
    """The largest error allowed in the values (default: 1e-8, or more with --cvar)."""
    time_limit: Option[float] = None
    """For a POMDP, the seconds after which its bounds are reported (default: 10)."""
    out: Option[Path] = None
    """Write the results to this .csv or .json file."""
    dynamics_out: Option[Path] = None
    """Write the tilted dynamics, at the first step, to this .csv file as a transition table."""
    picture: Option[Path] = None
    """Draw a grid's values and policy to this .png, .svg or .pdf file."""
    max_rows: int = 64
    """The most states to print."""


def run_command(args: Args) -> None:
    """Solve, write the files asked for, and print."""
    _check_outputs(args)
    source, grid = _load_env(args)
    if args.picture and not grid:
        raise ValueError("--picture needs a grid: a text map, a HazardGrid or a FrozenLake")
    if (pomdp := find_pomdp(source)) and args.dynamics_out:
        raise ValueError("--dynamics-out needs state values, which a POMDP does not have")
    problem = _build_problem(args, pomdp.gamma if pomdp else None)
    solution = solve(source, tol=args.tol, time_limit=args.time_limit, **problem)
    if pomdp:
        report_solution(solution, _format_objective(solution), args.out, args.json)
        return
    is_tail = isinstance(solution, TailSolution)
    build_record: Any = build_tail_record if is_tail else build_solution_record
    if args.out and args.out.suffix.lower() == ".json":
        with open_output(args.out) as stream:
            stream.write(f"{format_json(build_record(solution))}\n".encode())
    elif args.out:
        write_csv(args.out, (iterate_tail_rows if is_tail else iterate_solution_rows)(solution))
    _write_dynamics_and_picture(args, solution, grid)
    if args.json:
        print_json(build_record(solution))
    elif is_tail:
        _print_tail_solution(solution, grid, args.max_rows)
    else:
        _print_solution(solution, grid, args.max_rows)


def _check_outputs(args: Args) -> None:
    # An input may be an earlier output, which `check_replaceable` accepts.
    inputs = (args.model, *map(args.env_kwargs.get, ("mdp", "map", "model")))
    used_paths = {Path(path).resolve() for path in inputs if isinstance(path, str)}
    for flag, path, suffixes in (
        ("--out", args.out, (".csv", ".json")),
        ("--dynamics-out", args.dynamics_out, (".csv",)),
        ("--picture", args.picture, (".png", ".svg", ".pdf")),
    ):
        if path is None:
            continue
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"{flag} must end in {' or '.join(suffixes)}, not {path.name!r}")
        if flag != "--out" and (measures := args.get_given("cvar", "evar")):
            raise ValueError(f"{flag} needs state values, which --{min(measures)} does not give")
        if path.resolve() in used_paths:
            raise ValueError(f"{flag} would overwrite {path}, which this command already uses")
        check_replaceable(path)
        used_paths.add(path.resolve())


def _load_env(args: Args) -> tuple[Any, Grid | None]:
    """The environment, and its map if it has one."""
    env_id, env_kwargs = resolve_source(args.model)
    env = make_env(env_id, **env_kwargs | args.env_kwargs)
    options = env.spec.kwargs if env.spec else {}
    if options.get("map_name", "") is None and options.get("desc") is None:
        raise ValueError("map_name=None draws a new map each time: give the map itself as desc")
    return env, get_grid(env)


def _build_problem(args: Args, default_gamma: float | None) -> dict[str, Any]:
    if args.lambda_p == "auto":
        raise ValueError("--lambda-p auto is for agents; give the solver a number, or inf")
    problem: dict[str, Any] = args.get_problem() | {"baseline": args.baseline or None}
    problem |= args.get_given("ambiguity")
    problem.pop("cvar", None)
    if default_gamma is not None:
        problem.setdefault("gamma", default_gamma)
    if args.whole_return:
        objective = Objective(**problem)
        if not objective.horizon or objective.radius is not None:
            raise ValueError("--whole-return needs --horizon, and cannot go with --radius")
        for name in ("lambda_p", "lambda_s"):
            weight = getattr(objective, name)
            problem[name] = discounted_weights(weight, objective.gamma, objective.horizon)
    return problem | args.get_given("cvar", "evar")


def _write_dynamics_and_picture(args: Args, solution: Solution, grid: Grid | None) -> None:
    if args.dynamics_out:
        write_csv(args.dynamics_out, iterate_model_rows(solution.tilted_model(0)))
    if args.picture and grid:
        v, policy = _get_first_step(solution, "v", "policy")
        figure = draw_grid(grid, values=v, policy=policy, title=_format_objective(solution))
        with open_output(args.picture) as stream:
            figure.savefig(stream, format=args.picture.suffix[1:].lower(), dpi=150)


def _print_solution(solution: Solution, grid: Grid | None, max_rows: int) -> None:
    model, formulation = solution.model, solution.formulation
    print(f"{formulation}: {formulation.description}\n{_format_objective(solution)}")
    sizes = f"{model.n_states:,} states, {model.n_actions:,} actions"
    print(f"{sizes}; error at most {solution.error_bound:.1e}")
    starts = np.flatnonzero(model.start)
    start = f"state {model.state_labels[starts[0]]!r}" if len(starts) == 1 else "the start states"
    print(f"Value from {start}: {solution.start_value:.8g}\n")
    v, pair_policy = _get_first_step(solution, "v", "pair_policy")
    if grid and max(grid.shape) <= _MAX_PRINTED_GRID_SIZE:
        print(_format_arrow_map(grid, *_get_first_step(solution, "policy")), end="\n\n")
    names = ACTIONS if grid else model.action_labels
    states = np.flatnonzero(grid.standable()) if grid else np.arange(model.n_states)
    shown = states[: max(max_rows, 0)]
    is_final = model.is_final
    rows = []
    for state in shown:
        span = slice(*model.pair_states.searchsorted([state, state + 1]))
        allowed_names = [names[action] for action in model.pairs[span] % model.n_actions]
        actions = "-" if is_final[state] else _format_actions(pair_policy[span], allowed_names)
        rows.append((escape_label(model.state_labels[state]), v[state], actions))
    title = "At the first step:" if solution.objective.horizon else ""
    print_table(("State", "Value", "Policy"), rows, title)
    if len(shown) < len(states):
        print(f"{len(states) - len(shown):,} more states: raise --max-rows, or use --out")


def _print_tail_solution(solution: TailSolution, grid: Grid | None, max_rows: int) -> None:
    model, name = solution.model, {"cvar": "CVaR", "evar": "EVaR"}[solution.measure]
    print(f"{name} of the return at alpha={solution.alpha:g}\n{_format_objective(solution)}")
    print(f"Value: {solution.start_value:.8g}; error at most {solution.error_bound:.1e}")
    if solution.threshold is None:
        print(f"The policy maximizes the entropic risk at lambda_s={solution.lambda_s:.6g}\n")
    else:
        print(f"The budget z starts at {solution.threshold:.8g}; a reward r makes it (z-r)/gamma\n")
    states = np.flatnonzero(model.start)[: max(max_rows, 0)]
    observations = {"observation": states, "return": np.zeros(len(states))}
    names = ACTIONS if grid else model.action_labels
    rows = zip(states, solution.predict(observations)[0] if len(states) else (), strict=True)
    labels = [(escape_label(model.state_labels[s]), escape_label(names[a])) for s, a in rows]
    print_table(("Start state", "Action"), labels, "Use --out for the whole policy.")


def _get_first_step(solution: Solution, *names: str) -> list[np.ndarray]:
    return [getattr(solution, name)[0 if solution.objective.horizon else ...] for name in names]


def _format_objective(solution: Solution | TailSolution) -> str:
    objective = solution.objective
    parts = [f"gamma={objective.gamma:g}"]
    for name in ("lambda_p", "lambda_s" if objective.radius is None else "radius", "horizon"):
        if (value := getattr(objective, name)) is not None:
            parts.append(f"{name}={value[0]:g}*gamma^t" if np.ndim(value) else f"{name}={value:g}")
    return "  ".join(parts + [f"ambiguity={objective.ambiguity}"] * bool(objective.ambiguity))


def _format_actions(probabilities: np.ndarray, names: Any) -> str:
    """The likeliest few actions."""
    order = [a for a in np.argsort(-probabilities, kind="stable") if probabilities[a] >= 0.005]
    if probabilities.max() == 1:
        return escape_label(names[order[0]])
    parts = [f"{names[a]} ({probabilities[a]:.0%})" for a in order[:4]]
    return escape_label(", ".join([*parts, "..."] if len(order) > 4 or not order else parts))


def _format_arrow_map(grid: Grid, policy: np.ndarray) -> str:
    arrows = _ARROWS if (sys.stdout.encoding or "").lower().startswith("utf") else "<v>^"
    moves = np.array(list(arrows))[policy.argmax(axis=1)]
    cells = np.where(grid.standable(), moves, list("".join(grid.rows))).reshape(grid.shape)
    pairs = zip(grid.rows, cells, strict=True)
    return "\n".join(escape_label(f"  {' '.join(a)}    {' '.join(b)}") for a, b in pairs)
