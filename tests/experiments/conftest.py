from pathlib import Path

import pytest

from klr_rl.experiments.reporting import comparison


@pytest.fixture
def no_report(monkeypatch):
    """Skips the report, which takes longer than these runs, and makes study_envs importable."""
    monkeypatch.setattr(comparison, "write_report", lambda results, store: None)
    monkeypatch.syspath_prepend(Path(__file__).parent)
