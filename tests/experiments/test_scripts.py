"""Short, seeded runs of the scripts in experiments/."""

import random
import runpy
import sys
from argparse import Namespace

import pytest

from tests.experiments.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:training ended")
STRESS = runpy.run_path(str(ROOT / "experiments/stress_runs.py"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to import torch only once")
@pytest.mark.parametrize("agent", STRESS["TASKS"])
def test_killed_run_matches_an_uninterrupted_one(agent, tmp_path):
    tally = STRESS["kill_until_done"](agent, 2000, 3, tmp_path, random.Random(0))
    assert tally["kills"] > 0
    assert tally["lost progress"] == 0
    assert tally["runs that ended bit for bit as if never killed"] == 1


def test_corrupt_checkpoint_raises_or_loads_unchanged():
    tally, _, memory = STRESS["load_corrupted"](90, random.Random(0))
    assert tally.keys() == {"a clear error", "the right agent"}
    assert memory < 50e6


@pytest.mark.parametrize("changed", ["script.py", "klr_rl/risk.py", "lib-1.dist-info/METADATA"])
def test_harness_cache_depends_on_code_and_libraries(changed, tmp_path, monkeypatch):
    harness = runpy.run_path(str(ROOT / "experiments/harness.py"))
    files = {"script.py": "import os\ndef measure(): return os.urandom(8).hex()\n"}
    files |= {"klr_rl/risk.py": "X = 1", "lib-1.dist-info/METADATA": "Name: lib\nVersion: 1"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    spec = Namespace(submodule_search_locations=[tmp_path / "klr_rl"])
    monkeypatch.setitem(harness["hash_code"].__globals__, "find_spec", lambda name: spec)
    measure = runpy.run_path(str(tmp_path / "script.py"))["measure"]

    def get_result():
        return harness["_run_cached"](measure, {}, tmp_path, harness["hash_code"](measure))

    first = get_result()
    assert get_result() == first
    (tmp_path / changed).write_text(files[changed] + "0")
    assert get_result() != first


@pytest.mark.filterwarnings("ignore")
def test_risk_benchmark_prints_a_row_for_each_weight_and_agent(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "experiments")
    report = runpy.run_path(str(ROOT / "experiments/risk_benchmark.py"))["report_benchmark"]
    report.__globals__["BUDGETS"]["KLAC"] = (9, 1)
    report.__globals__["run_cases"] = lambda cases, _: [[f(**k, seed=0)] for f, k in cases]
    report(Namespace(parts=["Wear", "Portfolio"], agents="KLAC"))
    rows = [line.split(" | ") for line in capsys.readouterr().out.strip().splitlines()[2:]]
    assert [row[1:3] for row in rows] == [["-0.5", "KLAC"], ["+0.1", "KLAC"]]
    assert rows[0][5] == "-100.0% (-100.0%) |"  # The untrained V is 0.
