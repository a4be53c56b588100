"""The torch path, which devices other than the CPU take."""

import pytest
from gymnasium import spaces

from klr_rl.agents.networks import arrays
from tests.agents.helpers import (
    build_agent,
    build_toy_env,
    for_each_agent,
    get_fast_settings,
)


@for_each_agent
def test_torch_path_learns_same_values_as_numpy(cls, monkeypatch):
    def train_and_query():
        env = build_toy_env(cls, spaces.Box(-1, 1, (2,)))
        return (
            build_agent(cls, env, lambda_s=-1, lambda_p=3.0, **get_fast_settings(cls))
            .learn(48)
            .values([[0.5, 0.1]])
        )

    expected = train_and_query()
    monkeypatch.setattr(arrays, "NUMPY_DEVICE", None)
    assert train_and_query() == pytest.approx(expected, rel=1e-2)
