"""SOAP against least squares, against Adam, and inside KLAC."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from klr_rl import KLAC
from klr_rl.agents.networks.adam import Adam
from klr_rl.agents.networks.fused_mlp import FusedMLP
from klr_rl.agents.networks.soap import Soap


def fit_linear_model(use_soap, is_noisy=False):
    """The weights' largest error, on inputs whose standard deviations span a factor of 100."""
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(6, 6)))[0] * np.logspace(0, -2, 6)
    expected, network = rng.normal(size=(2, 3, 6)), FusedMLP([6, 3], rng, 2)
    optimizer = Soap(network, 6) if use_soap else Adam(network.get_parameters())
    for step in range(2000):
        x = (mixing @ rng.normal(size=(6, 256))).astype("f")
        output, cache = network.forward_with_cache(x)
        network.backward(cache, (output - expected @ x).astype("f"))
        optimizer.step(network.get_gradients(), 0.05 * (1 - step / 2000))
        if use_soap:
            optimizer.update_bases(network.get_gradients(), step, 1, is_noisy)
    return abs(network.get_output_layer()[0] - expected).max()


def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not():
    assert fit_linear_model(use_soap=True) < 0.02
    assert fit_linear_model(use_soap=False) > 0.2


def test_soap_makes_adams_steps_on_noisy_targets(monkeypatch):
    monkeypatch.setattr(Adam, "beta2", Soap.beta2)
    expected = fit_linear_model(use_soap=False)
    assert fit_linear_model(use_soap=True, is_noisy=True) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("max_size", [2, 3, 5])
def test_soap_continues_from_an_adam_state(max_size):
    rng = np.random.default_rng(0)
    network = FusedMLP([3, 5, 2], rng, 2)
    gradients = torch.tensor(rng.normal(size=(3, len(network.flat))), dtype=torch.float32)
    adam, soap = Adam(network.get_parameters()), Soap(other := copy.deepcopy(network), max_size)
    adam.beta2 = soap.beta2
    adam.step([gradients[0]], 0.1)
    soap.step([gradients[1]], 0.1)
    soap.update_bases([gradients[1]], 0, 8, False)
    other.load_state_dict(network.state_dict())
    soap.load_state_dict(adam.state_dict())
    for optimizer in (adam, soap):
        optimizer.step([gradients[2]], 0.1)
    assert_close(other.flat, network.flat)


@pytest.mark.parametrize(
    ("policy_kwargs", "expected"),
    [
        ({}, Soap),
        ({"net_arch": [256, 256]}, Adam),
        ({"net_arch": []}, Adam),
        ({"activation_fn": torch.nn.GELU}, Adam),
    ],
)
def test_klac_uses_soap_for_small_fused_networks(policy_kwargs, expected):
    agent = KLAC("MlpPolicy", "klr_rl/Portfolio-v0", policy_kwargs=policy_kwargs)
    assert type(agent.critic_optimizer) is type(agent.actor_optimizer) is expected
