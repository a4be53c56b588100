"""What a worker does for one run: train, test, and return every file as bytes.

A job needs no disk that the caller can see, so the same code serves local cores and a cluster.
"""

__lazy_modules__ = ["klr_rl.agents.checkpoint.persistence", "klr_rl.experiments.jobs.budget"]

import io
import json
import math
import tempfile
import threading
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from klr_rl.agents.checkpoint.persistence import load
from klr_rl.experiments.evaluation import FIRST_SEED, Episodes, play
from klr_rl.experiments.jobs.budget import train_on_budget
from klr_rl.experiments.jobs.machine import describe_machine
from klr_rl.experiments.peers import Peer
from klr_rl.experiments.peers.fixed_policy import FixedPeer
from klr_rl.experiments.plan.runs import Condition, Training
from klr_rl.experiments.storage.fingerprints import compute_digest
from klr_rl.utils.adapters import get_update_count

RECORD = "training.json"
WEIGHTS = ("lambda_p", "lambda_s")  # Those in use at the end of training.
EVENTS = "events.out.tfevents"
_NO_UPDATE_WARNING = (
    "made no update, so the score is that of an untrained agent. The budget ended before "
    "learning_starts, the end of the first rollout or the first nonzero reward."
)
# Runs share the process's random generators, so a worker with many threads runs one at a time.
_JOB_LOCK = threading.Lock()


@dataclass(frozen=True)
class Job:
    training: Training
    conditions: tuple[Condition, ...]
    stored_agent: bytes | None = None
    """Given when only tests are missing."""
    test_seed: int = FIRST_SEED


@dataclass
class JobResult:
    """The files that were completed, and the error that prevented the rest."""

    files: dict[str, bytes] = field(default_factory=dict)
    error: str | None = None


def get_agent_filename(training: Training) -> str:
    return "policy.safetensors" if training.is_peer else "agent.zip"


def get_episodes_filename(condition: Condition) -> str:
    return f"episodes-{compute_digest(condition)}.npz"


def read_episodes(content: bytes) -> Episodes:
    with np.load(io.BytesIO(content)) as arrays:
        return Episodes(**arrays)


def describe_error(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def execute(job: Job) -> JobResult:
    """A failure is part of the result, so that the study continues."""
    result = JobResult()
    with _JOB_LOCK, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        try:
            path = Path(directory, get_agent_filename(job.training))
            if isinstance(job.training.learner, FixedPeer):
                agent, result.files = None, {RECORD: _format_record([], set(), None)}
            elif job.stored_agent is None:
                agent, result.files = _train_agent(job.training, path)
            else:
                path.write_bytes(job.stored_agent)
                agent = _load_agent(job.training, path)
        except Exception as error:
            return JobResult(error=describe_error(error))
        for condition in job.conditions:
            try:
                result.files[get_episodes_filename(condition)] = _test_agent(agent, job, condition)
            except Exception as error:
                result.error = describe_error(error)
    return result


def _train_agent(training: Training, path: Path) -> tuple[Any, dict[str, bytes]]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        agent, curve = train_on_budget(training, tensorboard_log=path.parent)
    if isinstance(training.learner, Peer):
        training.learner.save_policy(agent, path)
    else:
        agent.save(path)
    files = {path.name: path.read_bytes()}
    for index, events in enumerate(sorted(path.parent.rglob(f"{EVENTS}*"))):
        files[f"{EVENTS}.{index}"] = events.read_bytes()
    messages = {str(w.message) for w in caught if not issubclass(w.category, ResourceWarning)}
    problem = getattr(agent, "problem", {})  # As JSON has no inf, that weight is left out.
    weights = {k: x for k in WEIGHTS if math.isfinite(x := problem.get(k, math.inf))}
    if not (update_count := get_update_count(agent)):
        messages.add(_NO_UPDATE_WARNING)
    return agent, files | {RECORD: _format_record(curve, messages, update_count, **weights)}


def _format_record(
    curve: list[Any], messages: set[str], update_count: int | None, **weights: float
) -> bytes:
    record = {"curve": curve, "warnings": sorted(messages), "machine": describe_machine()}
    return json.dumps(record | {"updates": update_count} | weights, indent=1).encode()


def _load_agent(training: Training, path: Path) -> Any:
    if isinstance(training.learner, Peer):
        return training.learner.load_policy(path)
    return load(path, training.learner.make_vec_env(), **training.learner.import_settings())


def _test_agent(agent: Any, job: Job, condition: Condition) -> bytes:
    """A fixed policy is built anew, so that its random draws do not depend on earlier tests."""
    agent = agent or job.training.learner.build(seed=job.training.seed)
    make = partial(job.training.learner.make_env, **condition.changes)
    count, content = condition.episodes, io.BytesIO()
    episodes = play(agent, make, count, seed=job.test_seed, max_steps=condition.max_steps)
    np.savez_compressed(content, **asdict(episodes))
    return content.getvalue()
