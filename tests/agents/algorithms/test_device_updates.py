"""An update is one fixed sequence of kernels, so that a GPU can replay it as a CUDA graph."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch.utils._python_dispatch import TorchDispatchMode

from klr_rl import KLAC, KLPO, KLQ
from klr_rl.agents.algorithms import device_updates
from klr_rl.agents.networks import arrays
from klr_rl.envs import ObserveReturn
from tests.agents.helpers import ENV_IDS, record_random_log
from tests.agents.policies.test_allowed_actions import make_tabular_env

pytestmark = pytest.mark.filterwarnings("ignore:training ended")
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
HOST_OPERATORS = ("_local_scalar_dense", "nonzero", "bincount", "is_nonzero", "equal")


class ImageObservation(gym.ObservationWrapper):
    observation_space = gym.spaces.Box(0, 255, (1, 36, 36), np.uint8)

    def observation(self, state):
        return np.full((1, 36, 36), 100 + 90 * np.tanh(state[1]), np.uint8)


def make_normalized_env(env_id):
    return VecNormalize(make_vec_env(env_id, 2))


def make_image_env(env_id):
    return ImageObservation(gym.make(env_id))


def observe_return(env_id):
    return ObserveReturn(gym.make(env_id, max_episode_steps=9))


SHORT_CLONING = {"hyperparameters": {"cloning_update_range": (5, 5), "log_critic_warmup": 40}}
BASELINE = {"baseline": [0.3, 0.7], "target_kl": 0.1, "hyperparameters": {"critic_warmup": 40}}
# Eigenvectors of a rank-deficient covariance would amplify rounding, so the layers are narrow.
SOAP = {"policy_kwargs": {"net_arch": [2]}, "hyperparameters": {"max_soap_width": 4}}
CASES = {
    "KLQ-risk": (KLQ, gym.make, "CartPole-v1", {"lambda_s": -1}),
    "KLQ-ball": (KLQ, gym.make, "klr_rl/RandomTable-v0", {"radius": 0.1, "horizon": 9}),
    "KLQ-baseline": (KLQ, make_normalized_env, "CartPole-v1", BASELINE),
    "KLQ-image": (KLQ, make_image_env, "CartPole-v1", {"batch_size": 2, "learning_starts": 130}),
    "KLAC-neutral": (KLAC, make_normalized_env, "Pendulum-v1", {"buffer_size": 50}),
    "KLAC-risk": (KLAC, gym.make, "klr_rl/LQG-v0", {"lambda_s": -0.1, "lambda_p": 2}),
    "KLAC-soap": (KLAC, gym.make, "klr_rl/LQG-v0", SOAP),
    "KLAC-variance": (KLAC, gym.make, "Pendulum-v1", {"hyperparameters": {"variance_exponent": 1}}),
    "KLAC-cvar": (KLAC, observe_return, "Pendulum-v1", {"cvar": 0.2}),
    "KLQ-log": (KLQ, record_random_log, KLQ, SHORT_CLONING),
    "KLPO-risk": (KLPO, gym.make, "Pendulum-v1", {"lambda_s": -0.1}),
    "KLPO-discrete": (KLPO, gym.make, "CartPole-v1", {}),
}


class KernelRecorder(TorchDispatchMode):
    """Stands in for a CUDA graph: it repeats the recorded operators on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.update_count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in HOST_OPERATORS, f"{name} reads a value on the host"
        output = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, output))
        return output

    def capture(self, function):
        with self:
            outputs = function()
        calls, self.calls, pending = self.calls, [], [True]

        @torch.no_grad()
        def replay():
            if pending and pending.pop():  # Unlike a capture, the recording ran the operators.
                return outputs
            for operator, args, kwargs, recorded in calls:
                output = operator(*args, **kwargs)
                pairs = zip(recorded, output, strict=True) if type(output) is tuple else None
                for target, source in pairs or [(recorded, output)]:
                    if isinstance(target, torch.Tensor):
                        target.detach().copy_(source)
            self.update_count += any("adam" in str(call[0]) for call in calls)
            return outputs

        return replay


def build_agent(case, device):
    cls, make, env_id, settings = CASES[case]
    sizes = {"learning_starts": 20, "gradient_steps": -1}
    if cls is KLPO:
        sizes = {"n_steps": 32, "n_epochs": 2, "hyperparameters": {"advantage_sample_count": 64}}
    policy = "CnnPolicy" if make is make_image_env else "MlpPolicy"
    defaults = sizes | {"batch_size": 16, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
    return cls(policy, make(env_id), device=device, **defaults | settings)


def get_values(agent):
    agent.observation_space.seed(0)
    samples = np.array([agent.observation_space.sample() for _ in range(4)])
    return agent.values(samples.clip(-1, 1) if samples.dtype.kind == "f" else samples)


@pytest.mark.parametrize("case", CASES)
def test_replayed_updates_match_numpy_updates(case, monkeypatch):
    expected = get_values(build_agent(case, "cpu").learn(200))
    monkeypatch.setattr(arrays, "NUMPY_DEVICE", None)
    agent, recorder = build_agent(case, "cpu"), KernelRecorder()
    agent.runner.capture = recorder.capture
    replayed = get_values(agent.learn(200))
    assert recorder.update_count > 0
    assert replayed.tolist() == get_values(build_agent(case, "cpu").learn(200)).tolist()
    assert replayed == pytest.approx(expected, rel=0.02, abs=0.02)


@pytest.mark.parametrize(
    ("cls", "policy", "env_id", "expected"),
    [
        (KLAC, "MlpPolicy", "Pendulum-v1", "cpu"),
        (KLAC, "MlpPolicy", "HalfCheetah-v5", "auto"),
        (KLQ, "MlpPolicy", "FrozenLake-v1", "cpu"),
        (KLPO, "MlpLstmPolicy", "CartPole-v1", "cpu"),
    ],
)
def test_auto_device_looks_for_gpu_only_with_wide_network(
    cls, policy, env_id, expected, monkeypatch
):
    requested = []
    monkeypatch.setattr(
        device_updates, "get_device", lambda name: requested.append(name) or torch.device("cpu")
    )
    cls(policy, env_id)
    assert requested == [expected]


@pytest.mark.parametrize("cls", [KLQ, KLAC])
def test_stated_weights_survive_float32_on_device(cls, monkeypatch):
    monkeypatch.setattr(arrays, "NUMPY_DEVICE", None)
    env_id, weights = ENV_IDS[cls], {"lambda_p": 0.3, "lambda_s": -1e-4}
    agent = cls("MlpPolicy", env_id, learning_starts=20, seed=0, **weights).learn(100)
    assert agent.runner is not None and agent.problem.items() >= weights.items()


def test_baseline_without_allowed_action_is_rejected_on_device(monkeypatch):
    monkeypatch.setattr(arrays, "NUMPY_DEVICE", None)
    with pytest.raises(ValueError, match="state 1 allows"):
        KLQ("MlpPolicy", make_tabular_env(), baseline=[1.0, 0.0, 0.0], seed=0).learn(20)


@requires_gpu
@pytest.mark.parametrize("case", CASES)
def test_cuda_graph_updates_match_numpy_updates(case):
    expected = get_values(build_agent(case, "cpu").learn(200))
    agent = build_agent(case, "cuda").learn(200)
    assert agent.runner.capture is not None
    assert get_values(agent) == pytest.approx(expected, rel=0.05, abs=0.05)


@requires_gpu
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("case", CASES)
def test_checkpoint_moves_between_devices(case, source, target):
    agent, stream, (_, make, env_id, _) = build_agent(case, source), io.BytesIO(), CASES[case]
    agent.learn(100).save(stream, include=["replay_buffer", "random_state"])
    loaded = type(agent).load(stream, make(env_id), device=target)
    assert get_values(loaded) == pytest.approx(get_values(agent), rel=1e-2, abs=1e-3)
    for each in (agent, loaded):
        each.learn(100, reset_num_timesteps=False)
    assert get_values(loaded) == pytest.approx(get_values(agent), rel=0.05, abs=0.05)
