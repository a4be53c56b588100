import json
from pathlib import Path

import pytest
from PIL import Image

from klr_rl.cli import main
from klr_rl.experiments.recipes import Recipe


def test_evaluate_sweeps_and_records_a_gif(inline_cli, capsys):
    Recipe(env="klr_rl/HazardGrid-v0").build(seed=0).save("agent.zip")
    Path("short.txt").write_text("step = -2\nG = reward 0, ends\n" + "S######\n" * 7)
    flags = "--episodes 4 --max-steps 3 --sweep map=short.txt --gif one.gif --json"
    assert main(["evaluate", "agent.zip", "klr_rl/HazardGrid-v0", *flags.split()]) == 0
    out, err = capsys.readouterr()
    (row,) = json.loads(out)["sweep"]
    assert [row[key] for key in ("mean", "cvar", "worst", "capped")] == pytest.approx(
        [-6, -6, -6, 1]
    )
    assert "cut off" in err
    with Image.open("one.gif") as gif:
        assert gif.format == "GIF"
