"""The files of format 1, which tests/fixtures/write_fixtures.py describes, open and resume."""

import copy
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import klr_rl
from klr_rl import KLQ
from klr_rl.agents.checkpoint import archive
from klr_rl.agents.checkpoint.archive import read_archive
from klr_rl.agents.checkpoint.migrations import migrate_tree
from klr_rl.agents.checkpoint.serialization import (
    serialize_space,
)
from tests.agents.helpers import (
    FULL_STATE,
    UNIT_BOX,
    build_agent,
    flatten_tree,
    get_learned_state,
    save_to_stream,
)
from tests.fixtures.write_fixtures import EXTRACTOR

# SAC added use_sde to the policy_kwargs that two fixtures share with it.
pytestmark = pytest.mark.filterwarnings("ignore:policy_kwargs' use_sde has no counterpart")
DIRECTORY = Path(__file__).parents[2] / "fixtures/format_1"
CHECKPOINTS = sorted(DIRECTORY.glob("KL*.zip"))
for_each_checkpoint = pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.stem)


def load_fixture(path):
    """The agent, and its recorded outputs."""
    expected = json.loads(path.with_suffix(".json").read_text())
    code = EXTRACTOR if "extractor" in path.name else {}
    return klr_rl.load(path, expected["env"], **code), expected


def test_fixtures_cover_every_agent():
    assert {path.name.partition("-")[0] for path in CHECKPOINTS} == {"KLQ", "KLAC", "KLPO"}


@for_each_checkpoint
def test_format_1_checkpoint_returns_recorded_outputs(path):
    agent, expected = load_fixture(path)
    observations = np.array(expected["observations"])
    actions = agent.predict(observations, deterministic=True)[0]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    np.testing.assert_allclose(agent.values(observations), expected["values"], rtol=1e-4)
    if "q_values" in expected:
        q_values = agent.q_values(observations, actions)
        np.testing.assert_allclose(q_values, expected["q_values"], rtol=1e-4)


def count_leaves(tree):
    """The multiset of a tree's values, whatever their keys."""
    leaves = (np.asarray(leaf) for leaf in flatten_tree(tree).values() if leaf is not None)
    return Counter((leaf.dtype.kind, leaf.shape, repr(leaf.tolist())) for leaf in leaves)


def read_unmigrated(path, kind, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "migrate_tree", lambda tree, *_: tree)
        return read_archive(path, kind)


@for_each_checkpoint
def test_format_1_checkpoint_loads_every_value(path, monkeypatch):
    original, migrated = read_unmigrated(path, "agent", monkeypatch), read_archive(path, "agent")
    agent = load_fixture(path)[0]
    loaded = read_archive(save_to_stream(agent, include=FULL_STATE), "agent")
    if activation := original["state"].pop("units", None):
        assert agent.settings.hyperparameters.critic_activation == activation
    # These two belong to the next exploratory action alone, by mechanisms that no agent has now.
    original["state"].get("exploration", {}).pop("blur", None)
    if original["agent"] == "KLQ":
        del original["state"]["unfinished"]["actions"]
    governor = original["state"].pop("governor")
    cap = governor["resolution"] / (2 * governor["doubt"]) if governor["doubt"] else np.inf
    magnitude = min(abs(governor["asked"]), governor["size"], cap)
    assert agent.risk_scheduler.effective_lambda_s == np.copysign(magnitude, governor["asked"])
    assert agent.risk_scheduler.max_exponent == governor["ceiling"]
    parts = {"state": "state", "replay_buffer": "replay_buffer", "spaces": "spaces"}
    for old, new in (parts | {"normaliser": "vec_normalize"}).items():
        assert not count_leaves(original[old]) - count_leaves(loaded[new]), old
    assert not count_leaves(original["settings"]) - count_leaves(loaded["settings"])
    # The multisets would not reveal two values that `set_state` exchanged.
    actual = flatten_tree(loaded["state"])
    for key, leaf in flatten_tree(migrated["state"]).items():
        np.testing.assert_array_equal(actual[key], leaf, key)


@for_each_checkpoint
def test_format_1_checkpoint_resumes_training(path):
    agent = load_fixture(path)[0]
    step_count, state = agent.num_timesteps, get_learned_state(agent)
    agent.learn(64, reset_num_timesteps=False)
    assert agent.num_timesteps == step_count + 64
    assert get_learned_state(agent) != state
    assert all(x.isfinite().all() for x in agent.networks.state_dict().values())


def test_format_1_replay_buffer_loads_and_trains(monkeypatch):
    path, agent = DIRECTORY / "replay-buffer.zip", build_agent(KLQ, learning_starts=100)
    original = read_unmigrated(path, "replay buffer", monkeypatch)
    agent.load_replay_buffer(path)
    assert count_leaves(agent.replay_buffer.get_state()) == count_leaves(original)
    assert (
        agent.replay_buffer.storage.dones[:150].tolist()
        == original["transitions"]["ended"].tolist()
    )
    assert agent.learn(20).update_count > 0


def test_migration_drops_refresh_interval_only_for_klpo(monkeypatch):
    for name, expected in [("KLPO", None), ("KLQ", 5), ("KLAC", 5)]:
        tree = read_unmigrated(DIRECTORY / f"{name}-1.zip", "agent", monkeypatch)
        tree["settings"]["refresh_interval"] = 5
        assert migrate_tree(tree, "agent", 1)["settings"]["refresh_interval"] == expected


@pytest.mark.parametrize(
    ("space", "q_heads", "activation", "expected"),
    [
        (spaces.Discrete(2), 2, None, "Squareplus"),
        (spaces.Dict(a=spaces.Discrete(2)), 2, None, "Squareplus"),
        (spaces.Dict(a=spaces.Discrete(2), b=UNIT_BOX), 2, None, None),
        (spaces.Discrete(2), 2, "Tanh", "Tanh"),
        (spaces.Discrete(2), 0, None, None),
        (UNIT_BOX, 2, None, None),
    ],
)
def test_migration_states_activation_of_nested_baseline(
    space, q_heads, activation, expected, monkeypatch
):
    tree = read_unmigrated(DIRECTORY / "KLPO-agent-baseline.zip", "agent", monkeypatch)
    outer = tree["settings"]["baseline"]
    inner = outer["baseline"] = copy.deepcopy(outer)
    inner["spaces"][0], keywords = serialize_space(space), inner["keywords"]["table"]
    keywords["q_heads"], keywords["policy_kwargs"]["table"]["activation_fn"] = q_heads, activation
    migrate_tree(tree, "agent", 1)
    assert keywords["policy_kwargs"]["table"]["activation_fn"] == expected
    assert "network.flat" in inner["weights"]


@pytest.mark.parametrize("kind", ["agent", "replay buffer"])
def test_migration_leaves_current_version_unchanged(kind):
    assert migrate_tree({"added": 1}, kind, archive.VERSION) == {"added": 1}
