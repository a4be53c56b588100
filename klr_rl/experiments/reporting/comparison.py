"""Run a study, or the part of it that is still missing, and write its report."""

from collections.abc import Callable, Sequence
from pathlib import Path

from klr_rl.experiments.jobs.executors import Executor
from klr_rl.experiments.plan.expansion import build_plan
from klr_rl.experiments.plan.study import Study
from klr_rl.experiments.reporting.report import list_report_paths, write_report
from klr_rl.experiments.storage.directories import lock_directory
from klr_rl.experiments.studies.results import Results, collect_results
from klr_rl.experiments.studies.runner import execute_missing_runs
from klr_rl.experiments.studies.store import Store


def run_comparison(
    study: Study,
    output_directory: Path,
    executor: Executor,
    only: Sequence[str] = (),
    log: Callable[[str], None] = lambda line: None,
) -> Results:
    plan = build_plan(study, only)
    for notice in plan.notices:
        log(notice)
    with lock_directory(output_directory):
        store = Store(output_directory)
        store.prepare_outputs(plan.runs, list_report_paths(plan.runs))
        errors = execute_missing_runs(plan.runs, store, executor, log)
        results = collect_results(study, plan, store, errors)
        write_report(results, store)
    return results
