"""A study's directory. Finished work lies under runs/, named by the digest of its inputs."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from klr_rl.experiments.evaluation import Episodes
from klr_rl.experiments.jobs.job import (
    EVENTS,
    RECORD,
    Job,
    get_agent_filename,
    get_episodes_filename,
    read_episodes,
)
from klr_rl.experiments.plan.runs import Condition, Run
from klr_rl.experiments.studies.legacy import find_legacy_outputs
from klr_rl.utils.file_io import MANIFEST, check_replaceable, is_own_output, open_output

_MARKER = ".klr-study"  # Lists the paths of the report and the logs. Version 0.1 left it empty.
_RUN_FILE = re.compile(rf"episodes-[0-9a-f]{{16}}\.npz|{EVENTS}\.\d+|{RECORD}")
_DIRECTORIES = ("runs", "tensorboard", "figures")
_OUTPUT_NAMES = (*_DIRECTORIES, "report.html", "results.json", "summary.csv", "runs.csv")


class Store:
    """The caller holds the directory's lock."""

    def __init__(self, directory: Path) -> None:
        self.directory, marker = directory, directory / _MARKER
        existing = [name for name in _OUTPUT_NAMES if (directory / name).exists()]
        if existing and not marker.exists():
            raise ValueError(f"no study wrote {directory / existing[0]}: choose another directory")
        self._outputs = set(marker.read_text("utf-8").splitlines() if marker.exists() else ())

    def prepare_outputs(self, runs: list[Run], report_names: Iterable[str]) -> None:
        """Fail before training if an output would replace a user's file, then reset the logs."""
        if (self.directory / _MARKER).exists() and not self._outputs:
            for path in find_legacy_outputs(self.directory, runs):
                content = path.read_bytes()
                if path.name in ("report.html", "results.json"):  # Edits cannot be detected.
                    _rename_to_backup(path)
                path.unlink(missing_ok=True)
                self.write_output(path.relative_to(self.directory).as_posix(), content)
        for name in (*report_names, *(f"tensorboard/{run.name}/{EVENTS}.0" for run in runs)):
            self._check_output(name)
        self.register_output(_MARKER)
        # The logs of earlier settings stay under runs/.
        self.remove_outputs(name for name in self._outputs if name.startswith("tensorboard/"))
        for run in runs:
            self.copy_logs(run)

    def register_output(self, name: str) -> Path:
        """List the relative path `name` as this study's output, and return its full path."""
        if name not in self._outputs:
            if name != _MARKER:
                self._check_output(name)
            self._outputs.add(name)
            with (self.directory / _MARKER).open("a", encoding="utf-8") as marker:
                marker.write(f"{name}\n")
        return self.directory / name

    def write_output(self, name: str, content: bytes) -> None:
        with open_output(self.register_output(name)) as stream:
            stream.write(content)

    def remove_stale_report(self, current: set[str]) -> None:
        self.remove_outputs(n for n in self._outputs - current if not n.startswith("tensorboard/"))

    def remove_outputs(self, names: Iterable[str]) -> None:
        """Remove those that are unedited, and the directories that this empties."""
        for name in names:
            is_inside = ".." not in Path(name).parts and not Path(name).is_absolute()
            if is_inside and is_own_output(path := self.directory / name):
                path.unlink()
                if [entry.name for entry in path.parent.iterdir()] == [MANIFEST]:
                    path.with_name(MANIFEST).unlink()
                    with suppress(OSError):
                        os.removedirs(path.parent)

    def _check_output(self, name: str) -> None:
        path = self.directory / name
        if name not in self._outputs and os.path.lexists(path):
            raise FileExistsError(f"{path} exists, and this study did not write it: move it away")
        check_replaceable(path)
        for parent in path.parents:
            if os.path.lexists(parent) and not parent.is_dir():
                raise FileExistsError(f"{parent} is not a directory: move it away")

    def get_run_directory(self, run: Run) -> Path:
        return self.directory / "runs" / run.key

    def read_record(self, run: Run) -> dict[str, Any] | None:
        """The curve, warnings and machine of a finished training, if there is one."""
        try:
            return json.loads((self.get_run_directory(run) / RECORD).read_bytes())
        except (OSError, ValueError):
            return None

    def read_episodes(self, run: Run, condition: Condition) -> Episodes | None:
        path = self.get_run_directory(run) / get_episodes_filename(condition)
        try:
            return read_episodes(path.read_bytes())
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None

    def get_missing_job(self, run: Run) -> Job | None:
        """The work that this run still needs. A new test reuses the trained agent."""
        if self.read_record(run) is not None:
            untested = tuple(c for c in run.conditions if self.read_episodes(run, c) is None)
            agent = self.get_run_directory(run) / get_agent_filename(run.training)
            if not untested:
                return None
            if agent.exists():
                return Job(run.training, untested, agent.read_bytes())
        return Job(run.training, run.conditions)

    def save_run_files(self, run: Run, files: Mapping[str, bytes]) -> None:
        """The record goes last, so an interrupted call leaves the run missing."""
        directory = self.get_run_directory(run)
        obsolete = {directory / Path(name).name for name in files}
        if RECORD in files:  # Tests of an earlier training no longer apply.
            obsolete |= {path for path in directory.glob("*") if _RUN_FILE.fullmatch(path.name)}
        for path in sorted(obsolete, key=lambda path: path.name != RECORD):
            if is_own_output(path):
                path.unlink()
            elif os.path.lexists(path):  # Corrupt, edited or from version 0.1.
                _rename_to_backup(path)
        for name in sorted(files, key=lambda name: name == RECORD):
            with open_output(directory / Path(name).name) as stream:
                stream.write(files[name])

    def copy_logs(self, run: Run) -> None:
        """Copy the run's log to a readable name."""
        for events in self.get_run_directory(run).glob(f"{EVENTS}.*"):
            if _RUN_FILE.fullmatch(events.name):
                self.write_output(f"tensorboard/{run.name}/{events.name}", events.read_bytes())


def _rename_to_backup(path: Path) -> None:
    path.rename(path.with_name(f"backup-{os.urandom(4).hex()}-{path.name}"))
