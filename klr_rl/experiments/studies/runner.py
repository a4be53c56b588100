"""Execute the runs of a study that are not stored yet."""

from collections.abc import Callable
from dataclasses import replace

from klr_rl.experiments.jobs.executors import Executor
from klr_rl.experiments.plan.runs import Run
from klr_rl.experiments.studies.results import group_by
from klr_rl.experiments.studies.store import Store


def execute_missing_runs(
    runs: list[Run], store: Store, executor: Executor, log: Callable[[str], None]
) -> dict[str, str]:
    """Returns errors by run key. A failure is not stored, so the next call retries that run."""
    groups = group_by(runs, lambda run: run.key)  # Entries may differ only in name or sweep.
    jobs = {k: job for k in groups if (job := store.get_missing_job(_merge_conditions(groups[k])))}
    log(f"{len(groups) - len(jobs)} of {len(groups)} runs are done already.")
    errors = {}
    for count, (key, result) in enumerate(executor(jobs), start=1):
        store.save_run_files(groups[key][0], result.files)
        for run in groups[key]:
            store.copy_logs(run)
        if result.error:
            errors[key] = result.error
        status = f"FAILED: {result.error}" if result.error else "done"
        log(f"[{count}/{len(jobs)}] {groups[key][0].name} {status}")
    return errors


def _merge_conditions(runs: list[Run]) -> Run:
    conditions = {repr(condition): condition for run in runs for condition in run.conditions}
    return replace(runs[0], conditions=tuple(conditions.values()))
