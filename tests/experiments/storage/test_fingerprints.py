import sys

import pytest

from klr_rl.envs import make_env
from klr_rl.experiments.storage import fingerprints
from klr_rl.experiments.storage.fingerprints import hash_env, hash_env_code

ENV_ID = "user_package.registration:UserEnv-v0"
MODULES = {
    "user_package/__init__.py": "",
    "user_package/registration.py": (
        "import gymnasium\ngymnasium.register('UserEnv-v0', 'user_package.env:UserEnv')"
    ),
    "user_package/env.py": (
        "import importlib\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "from .direct import VALUE\n"
        "plugin = importlib.import_module('user_' + 'computed')\n"
        "class UserEnv(CartPoleEnv):\n"
        "    def step(self, action):\n"
        "        from .namespace import lazy\n"
        "        importlib.import_module('user_literal')\n"
    ),
    "user_package/direct.py": "from user_transitive import VALUE",
    "user_package/namespace/lazy.py": "from .. import env\nraise RuntimeError('was imported')",
    "user_transitive.py": "VALUE = 1",
    "user_computed.py": "",
    "user_literal.py": "invalid syntax here",
    "user_package/unused.py": "",
}


@pytest.fixture
def user_env(tmp_path, monkeypatch):
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield make_env(ENV_ID)
    del fingerprints.gym.registry["UserEnv-v0"]
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


@pytest.mark.parametrize("name", MODULES)
def test_hash_env_code_covers_exactly_the_imported_modules(name, user_env, tmp_path):
    before = hash_env_code(user_env, ENV_ID)
    (tmp_path / name).write_text(f"{MODULES[name]}\nOTHER = 2\n")
    assert (hash_env_code(user_env, ENV_ID) == before) == ("unused" in name)


def test_hash_env_code_ignores_comments(user_env, tmp_path):
    before = hash_env_code(user_env)
    (tmp_path / "user_transitive.py").write_text("VALUE  =  1  # A comment.")
    assert hash_env_code(user_env) == before


def test_hash_env_code_leaves_klr_rl_to_hash_env(monkeypatch):
    env = make_env("klr_rl/IcyRoad-v0")
    code, libraries = hash_env_code(env), hash_env(env)
    monkeypatch.setattr(fingerprints, "_normalize_source", lambda path: "another release")
    monkeypatch.setattr(fingerprints, "_hash_library", fingerprints._hash_library.__wrapped__)
    assert hash_env_code(env) == code
    assert hash_env(env) != libraries


def test_source_patterns_cover_the_code_that_changes_results():
    patterns = (
        fingerprints._AGENT_SOURCES + fingerprints._ENV_SOURCES + fingerprints._BUDGET_SOURCES
    )
    matches = [set(fingerprints._PACKAGE.glob(pattern)) for pattern in patterns]
    assert all(matches)
    for package in ("agents", "envs", "exact"):
        assert set((fingerprints._PACKAGE / package).rglob("*.py")) <= set().union(*matches)
