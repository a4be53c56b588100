"""Every ```python block of the README and the manual runs. Blocks of one page share their names."""

import re
from pathlib import Path

import pytest

import klr_rl.exact
import klr_rl.planning

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text(encoding="utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    for directory in ("agents", "envs", "experiments"):
        (tmp_path / directory).symlink_to(ROOT / directory)
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # A traceback shows the page's line.
        exec(compile(padding + block[1], page, "exec"), names)


@pytest.mark.parametrize("module", [klr_rl, klr_rl.exact, klr_rl.planning, klr_rl.envs])
def test_the_reference_lists_every_public_name(module):
    listed = re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert set(module.__all__) <= set(listed)
