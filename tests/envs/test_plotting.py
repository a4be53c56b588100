from pathlib import Path

import pytest

from klr_rl import solve
from klr_rl.envs import draw_grid, make_env
from klr_rl.envs.plotting import trace_route

MAPS = Path(__file__).parents[2] / "envs"


@pytest.mark.parametrize("path", sorted(MAPS.glob("*.txt")), ids=lambda path: path.name)
def test_draw_grid_shows_distinct_routes_on_example_maps(path, tmp_path):
    env = make_env("klr_rl/HazardGrid-v0", map=path)
    grid = env.unwrapped.grid
    neutral, averse = (solve(env, gamma=0.99, lambda_s=weight) for weight in (0, -0.5))
    assert trace_route(grid, neutral.policy) != trace_route(grid, averse.policy)
    routes = {"$neutral^$": neutral.policy, "averse": averse.policy}
    figure = draw_grid(grid, routes=routes, values=averse.v, policy=averse.policy)
    figure.savefig(tmp_path / "routes.png", dpi=30)
    axes = figure.axes[0]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(routes)
    assert len(axes.get_lines()[1].get_xdata()) == len(trace_route(grid, averse.policy))
