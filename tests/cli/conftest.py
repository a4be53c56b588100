import json
from contextlib import nullcontext

import pytest

from klr_rl.cli import main
from klr_rl.cli.commands import compare, tune
from tests.experiments.helpers import InlineExecutor


@pytest.fixture
def klr(capsys, tmp_path, monkeypatch):
    """Run a command in an empty directory. Returns its status, its output and its error output."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        status = main(command.split())
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in command and out else out, err

    return run


@pytest.fixture
def inline_cli(monkeypatch, tmp_path):
    for command in (compare, tune):
        monkeypatch.setattr(command, "open_executor", lambda *_: nullcontext(InlineExecutor()))
    monkeypatch.chdir(tmp_path)
