"""What `klr solve` prints and writes for a partially observable model."""

from pathlib import Path
from typing import Any

from klr_rl.cli.output import escape_label, print_json, print_table
from klr_rl.exact import BeliefSolution
from klr_rl.utils.file_io import open_output
from klr_rl.utils.json_io import format_json
from klr_rl.utils.text_io import write_csv


def report_solution(
    solution: BeliefSolution, objective: str, out: Path | None, as_json: bool
) -> None:
    model, problem = solution.model, solution.objective.keywords()
    q, policy = solution.q_values(model.start), solution.action_probabilities(model.start)
    names = "start_value", "error_bound", "lower_bound", "upper_bound"
    record: dict[str, Any] = {"problem": {k: x for k, x in problem.items() if x is not None}}
    record |= {name: getattr(solution, name) for name in names}
    record |= {"actions": list(model.action_labels), "q": q, "policy": policy}
    rows = list(zip(model.action_labels, q.tolist(), policy.tolist(), strict=True))
    if out and out.suffix.lower() == ".json":
        with open_output(out) as stream:
            stream.write(f"{format_json(record)}\n".encode())
    elif out:
        write_csv(out, [("action", "q", "policy"), *rows])
    if as_json:
        print_json(record)
        return
    print(f"{model}\n{objective}")
    print(
        f"Value at the start: {solution.start_value:.8g}; error at most {solution.error_bound:.1e}"
    )
    print(
        f"The policy attains {solution.lower_bound:.8g}; none exceeds {solution.upper_bound:.8g}\n"
    )
    cells = [(escape_label(label), *numbers) for label, *numbers in rows]
    print_table(("Action", "Q, at least", "Policy"), cells, "At the start belief:")
