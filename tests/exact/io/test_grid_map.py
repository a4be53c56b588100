import gymnasium as gym
import numpy as np
import pytest

from klr_rl.exact import read_grid, solve
from klr_rl.exact.io.grid_map import parse_grid


def test_read_grid_reproduces_frozen_lake(tmp_path):
    text = "; Lake\r\nslip = 0.66666666666667\r\nH = ends\r\n\r\nS F F F\r\nFHFH  \r\nFFFH\r\nHFFG"
    (tmp_path / "lake.txt").write_bytes(text.encode("utf-8-sig"))
    actual = solve(read_grid(tmp_path / "lake.txt").to_mdp(), lambda_p=9, lambda_s=-1)
    expected = solve(gym.make("FrozenLake-v1"), lambda_p=9, lambda_s=-1)
    np.testing.assert_allclose(actual.q, expected.q, atol=1e-8)


def test_parse_grid_handles_walls_and_random_rewards():
    model = parse_grid("step = -1\n$ = reward 8, chance 0.25, ends\n#S$").to_mdp()
    assert model.to_table()[1][0] == [(1, 1, -1, False)]
    assert model.to_table()[1][2] == [(0.25, 2, 7, True), (0.75, 2, -1, False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S.\n...", "line 2: 3 cells"),
        ("S?", "line 1: unknown symbol '\\?'"),
        ("..G", "no start"),
        ("slip = 2\nS", "line 1: slip must be from 0 to 1"),
        ("G = prize 3\nSG", "line 1: 'prize 3' is not"),
    ],
)
def test_parse_grid_errors_name_the_line(text, message):
    with pytest.raises(ValueError, match=message):
        parse_grid(text)
