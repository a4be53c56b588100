"""`klr export`: write a saved agent's policy as a program that runs without this package."""

__lazy_modules__ = [
    "klr_rl.agents.policies.export",
    "klr_rl.cli.output",
    "klr_rl.cli.saved_agent",
    "klr_rl.experiments.recipes",
    "klr_rl.utils.file_io",
]

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from klr_rl.agents.policies.export import check_format, list_input_names
from klr_rl.cli.options import Option, OutputOptions
from klr_rl.cli.output import print_json
from klr_rl.cli.saved_agent import find_run_recipe, load_saved_agent
from klr_rl.experiments.recipes import Recipe
from klr_rl.utils.file_io import check_replaceable, open_output


@dataclass(kw_only=True)
class Args(OutputOptions):
    """Write the deterministic policy as a program that takes batches of raw observations.

    Normalization, Dict inputs, action masks and the actions' scaling are inside it.
    """

    agent: Positional[Path]
    """A saved agent, or the directory that `klr train` wrote."""
    recipe: Positional[Option[Path]] = None
    """For an agent's file, the recipe that names your own networks."""
    out: Path
    """The program's file: .onnx, or .pt2 for torch.export.load."""


def run_command(args: Args) -> None:
    check_format(args.out.suffix.lower())
    check_replaceable(args.out)
    with redirect_stdout(sys.stderr):
        recipe = Recipe.find(args.recipe) if args.recipe else None
        agent = load_saved_agent(args.agent, recipe)
        # Only the environment can tell the layout of a format 1 agent's images.
        if agent.transposed_keys is None and (recipe := recipe or find_run_recipe(args.agent)):
            agent.set_env(recipe.make_env())
        content = agent.serialize_program(args.out.suffix)
    with open_output(args.out) as stream:
        stream.write(content)
    inputs = list_input_names(agent.policy)
    if args.json:
        print_json({"out": args.out, "inputs": inputs})
    else:
        print(f"Wrote {args.out}, which takes batches of: {', '.join(inputs)}")
