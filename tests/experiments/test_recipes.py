import math

import pytest

from klr_rl import KLQ
from klr_rl.experiments.recipes import Recipe
from klr_rl.experiments.storage.config_files import MAX_FILE_BYTES
from tests.experiments.helpers import ROOT

EXAMPLES = sorted((ROOT / "agents").glob("*.toml"))
TEXT = '# Très prudent\nenv = "CartPole-v1"\nsteps = 2e4\n[settings]\nlambda_s = -inf\n'
EXPECTED = Recipe(env="CartPole-v1", steps=20_000, settings={"lambda_s": -math.inf})


def read_recipe(tmp_path, content):
    path = tmp_path / "recipe.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Recipe.find(path)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")],
)
def test_recipe_reads_windows_encodings(tmp_path, encoding, newline):
    assert read_recipe(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == EXPECTED


def test_recipe_round_trips_through_toml(tmp_path):
    assert read_recipe(tmp_path, EXPECTED.with_settings(radius=None).to_toml()) == EXPECTED


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('env = "a"\nstep = 3', "unknown key 'step'; did you mean 'steps'"),
        ('env = "a"\nlambda_s = 3', r"under \[settings\]"),
        ('env = "a"\n[settings]\nsteps = 3', "above the first table"),
        ("steps = 3", "'env' is missing"),
        ('env = "a"\nsteps = "many"', "steps=.*Expected `int`"),
        ('env = "a"\nsteps = true', "steps=.*Expected `int`"),
        ('env = "a"\nn_envs = 1000000', "n_envs=.*<= 4096"),
        ('env = "a"\nagent = "SAC"', "unknown agent 'SAC'"),
        ("env = CartPole", "line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (b"\x81\xff" + TEXT.encode(), "save it as UTF-8"),
        ("#" * (MAX_FILE_BYTES + 1), "larger than the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_recipe_errors_name_the_file(tmp_path, content, reason):
    with pytest.raises(ValueError, match=rf"recipe\.toml.*{reason}"):
        read_recipe(tmp_path, content)


def test_recipe_suggests_the_nearest_setting(tmp_path):
    with pytest.raises(ValueError, match="did you mean 'lambda_s'"):
        read_recipe(tmp_path, TEXT.replace("lambda_s", "lamda_s")).build()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_recipe_examples_build(path):
    recipe = Recipe.find(path)
    agent = recipe.build()
    assert (type(agent).__name__, agent.n_envs) == (recipe.agent or "KLQ", recipe.n_envs)


def test_recipe_instantiates_schedules_and_baselines(tmp_path):
    KLQ("MlpPolicy", "FrozenLake-v1", baseline=[0.1, 0.2, 0.3, 0.4]).save(tmp_path / "old")
    settings = {"baseline": str(tmp_path / "old.zip"), "lambda_s": {"start": 0, "end": -2}}
    agent = Recipe(env="FrozenLake-v1", settings=settings).build()
    assert agent.settings.lambda_s(0.25) == -1.5
    assert agent.action_probabilities([0])[0] == pytest.approx([0.1, 0.2, 0.3, 0.4])
