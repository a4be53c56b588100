"""Every supported action space."""

import numpy as np
import pytest
from gymnasium import spaces

from klr_rl import KLAC, KLPO, KLQ
from tests.agents.helpers import (
    build_agent,
    build_toy_env,
)


@pytest.mark.parametrize(
    ("cls", "actions"),
    [
        *((cls, spaces.Discrete(3, start=7)) for cls in (KLQ, KLPO)),
        *((cls, spaces.MultiDiscrete([2, 3], start=[4, -1])) for cls in (KLQ, KLPO)),
        *((cls, spaces.MultiBinary(3)) for cls in (KLQ, KLPO)),
        *((cls, spaces.Box(np.float32([2, -9]), np.float32([2, 30]))) for cls in (KLAC, KLPO)),
    ],
)
def test_predict_returns_actions_in_space(cls, actions):
    agent = build_agent(cls, build_toy_env(cls, actions=actions)).learn(64)
    selected = agent.predict([0, 0])[0]
    assert all(actions.contains(action) for action in selected)
    assert np.isfinite(agent.q_values([0, 0], selected)).all()
