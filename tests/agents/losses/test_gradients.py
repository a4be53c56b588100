"""Every closed-form gradient equals autograd's."""

import itertools
import math
import re
from dataclasses import replace
from math import inf
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from klr_rl import KLAC
from klr_rl.agents.losses import actor, targets
from klr_rl.agents.losses.critic import CriticLoss, KLBallLoss, LinexLoss
from klr_rl.agents.networks import arrays
from klr_rl.agents.networks.fused_mlp import ACTIVATIONS
from klr_rl.agents.policies.distributions import Categorical, Gaussian, ReferenceGaussian
from klr_rl.envs import make_env
from tests.agents.helpers import (
    LOG_STD_RANGE,
    build_agent,
    build_random_network,
    sample_normal,
)


def compute_network_gradients(convert, activation, use_rms_norm, output_size):
    network = build_random_network(activation, use_rms_norm, output_size)
    x = sample_normal(3, 7, seed=1).requires_grad_()
    upstream = sample_normal(2, output_size, 7, seed=2)
    flat = network.flat.clone().requires_grad_()
    expected = apply_network(network, flat, x)
    output, cache = network.forward_with_cache(convert(x))
    grad_x = network.backward(cache, convert(upstream), to_input=True)
    actual = output, network.get_gradients()[0], grad_x
    return actual, (expected, *torch.autograd.grad(expected, [flat, x], upstream))


def apply_network(network, flat, x):
    """An independent forward pass of `network` with the parameters `flat`."""
    custom = {"Squareplus": lambda z: z + (z * z + 0.5).sqrt()}
    activate = custom.get(network.activation) or getattr(nn, network.activation)()
    for index, (inputs, outputs) in enumerate(itertools.pairwise(network.sizes)):
        counts = [network.ensemble_size * outputs * size for size in (inputs, 1)]
        weight, bias, flat = flat.split([*counts, len(flat) - sum(counts)])
        x = activate(x) if index else x
        x = weight.view(-1, outputs, inputs) @ x + bias.view(-1, outputs, 1)
        if index == network.normalized_layer:
            x = x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt()
    return x


def compute_critic_gradients(convert, loss_class, weight_scale, max_exponent):
    loss = loss_class(*CRITIC_ARGUMENTS.get(loss_class, ()))
    outputs = sample_normal(2, loss.head_count, 40).double().requires_grad_()
    y, weight = sample_normal(40, seed=1).double(), 0.0
    if weight_scale:
        weight = weight_scale * (0.2 + sample_normal(40, seed=2).double().abs())
        is_clipped = loss.get_tilt_weight(outputs, weight) * (y - outputs[:, :1]) > max_exponent
        assert is_clipped.any() == (max_exponent < 1)
        assert not is_clipped.all()
    actual = loss.compute_gradient(
        convert(outputs), convert(y), convert(weight) if weight_scale else 0.0, max_exponent
    )
    return [actual], torch.autograd.grad(
        loss.compute_loss(outputs, y, weight, max_exponent), outputs
    )


def build_gaussians(convert, output, reference_name):
    """The policy of `output` for autograd, and the same policy on converted arrays."""
    reference = REFERENCES[reference_name]
    converted = reference
    if reference.mean is not None:
        converted = replace(reference, mean=convert(reference.mean), scale=convert(reference.scale))
    return Gaussian(reference, output, LOG_STD_RANGE), Gaussian(
        converted, convert(output), LOG_STD_RANGE
    )


def compute_soft_actor_gradients(convert, reference_name):
    output, noise, slope = (
        (0.5 * sample_normal(4, 6)).requires_grad_(),
        *sample_normal(2, 2, 6, seed=1),
    )
    policy, converted = build_gaussians(convert, output, reference_name)
    z = policy.mean + policy.std * noise
    action = policy.to_action(z)
    loss = actor.compute_soft_actor_loss(policy, z, (slope * action).sum(0), 0.7)
    grad_q = converted.reference.backpropagate(convert(slope), convert(action))
    gradients = actor.compute_soft_actor_gradient(converted, convert(z), grad_q, 0.7)
    return [converted.join_gradients(*gradients)], torch.autograd.grad(loss.sum(), output)


def compute_proximal_gradients(convert):
    output = (0.5 * sample_normal(4, 6)).requires_grad_()
    policy, converted = build_gaussians(convert, output, "uniform")
    previous = build_gaussians(convert, 0.5 * sample_normal(4, 6, seed=2), "uniform")
    loss = actor.compute_proximal_loss(policy, previous[0], 0.15)
    gradients = actor.compute_proximal_gradient(converted, previous[1], 0.15)
    return [converted.join_gradients(*gradients)], torch.autograd.grad(loss.sum(), output)


def compute_surrogate_gradients(convert, is_discrete, offset):
    output, advantages = (0.5 * sample_normal(4, 20)).requires_grad_(), sample_normal(20, seed=1)
    behavior_output = 0.5 * sample_normal(4, 20, seed=2)
    if is_discrete:
        log_reference = sample_normal(4, 20, seed=3).log_softmax(0)
        policy, behavior = (Categorical(log_reference, x) for x in (output, behavior_output))
        converted = Categorical(convert(log_reference), convert(output))
    else:
        policy, converted = build_gaussians(convert, output, "uniform")
        behavior = build_gaussians(convert, behavior_output, "uniform")[0]
    samples = behavior.sample(np.random.default_rng(0))
    log_ratio = policy.compute_log_ratio(samples) - behavior.compute_log_ratio(samples)
    log_ratio, scale = log_ratio + offset, math.exp(-offset)
    assert (log_ratio > actor.MAX_LOG_RATIO).any() == (offset > 0)
    loss = scale * actor.compute_surrogate_loss(log_ratio, advantages, 0.7)
    gradient = scale * actor.compute_surrogate_gradient(
        convert(log_ratio), convert(advantages), 0.7
    )
    actual = converted.compute_log_prob_gradient(convert(samples), gradient)
    return [actual], torch.autograd.grad(loss.sum(), output)


def compute_klac_actor_gradients(convert, lambda_p):
    """The gradients that KLAC passes to its actor's optimizer during 16 updates."""
    # This slope saturates the pessimism, at 1 − 1/2² for 2 action components, if it applies.
    hyperparameters = {"pessimism_slope": 1e9, "monitor_interval": 8}
    settings = {"lambda_p": lambda_p, "lambda_mm": 0.5, "hyperparameters": hyperparameters}
    device = arrays.NUMPY_DEVICE if convert is CONVERTERS["numpy"] else None
    with mock.patch.object(arrays, "NUMPY_DEVICE", device):
        agent = build_agent(KLAC, make_env("klr_rl/LQG-v0", A=np.eye(2)), **settings).learn(60)
        forward, results = mock.Mock(wraps=agent.online_critic.forward_with_cache), []
        step = agent.actor_optimizer.step

        def record_and_step(gradients, learning_rate):
            inputs = torch.as_tensor(forward.call_args.args[0])
            results.append(
                (gradients[0].clone(), differentiate_klac_actor_loss(agent, *inputs.split(2)))
            )
            step(gradients, learning_rate)

        agent.online_critic.forward_with_cache, agent.actor_optimizer.step = (
            forward,
            record_and_step,
        )
        agent.learn(16, reset_num_timesteps=False)
    actual, expected = zip(*results, strict=True)
    return actual, expected


def differentiate_klac_actor_loss(agent, features, actions):
    flat = agent.online_actor.flat.clone().requires_grad_()
    policy, previous = (
        Gaussian(
            ReferenceGaussian(), apply_network(agent.online_actor, x, features)[0], LOG_STD_RANGE
        )
        for x in (flat, agent.previous_actor.flat)
    )
    z = policy.mean + policy.std * ((actions.atanh() - policy.mean) / policy.std).detach()
    q = apply_network(
        agent.online_critic, agent.online_critic.flat, torch.cat([features, z.tanh()])
    )[:, 0]
    pessimism = 0.75 if agent.settings.lambda_p == "auto" else 0.0
    q = agent.value_normalizer.denormalize(targets.compute_pessimistic_value(q, pessimism))
    loss = actor.compute_soft_actor_loss(policy, z, q, 1 / agent.temperatures.lambda_p)
    loss += actor.compute_proximal_loss(policy, previous, agent.config.proximal_std) / 0.5
    return torch.autograd.grad(loss.mean() / agent.value_normalizer.std, flat)[0]


def find_closed_form_losses(base=CriticLoss):
    """The package's subclasses of `base` that override `compute_gradient`."""
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("klr_rl.") and "compute_gradient" in vars(subclass):
            yield subclass
        yield from find_closed_form_losses(subclass)


CONVERTERS = {"numpy": lambda x: x.detach().numpy(), "torch": lambda x: x.detach().clone()}
REFERENCES = {
    "uniform": ReferenceGaussian(),
    "squashed": ReferenceGaussian(sample_normal(2, 6, seed=3), sample_normal(2, 6, seed=4).exp()),
    "correlated": ReferenceGaussian(
        0.3 * sample_normal(2, 6, seed=3), 0.8 * sample_normal(2, 2, 6, seed=5), uses_tanh=False
    ),
}
CRITIC_ARGUMENTS = {KLBallLoss: (0.3,)}  # For a constructor that needs some.
# By the name in losses/actor.py: the comparison, and the values of each of its arguments.
ACTOR_CASES = {
    "compute_soft_actor_gradient": (compute_soft_actor_gradients, REFERENCES),
    "compute_proximal_gradient": (compute_proximal_gradients,),
    "compute_surrogate_gradient": (compute_surrogate_gradients, [True, False], [0.0, 10.0]),
}
CASES = [
    (compute_network_gradients, ACTIVATIONS, [False, True], [1, 2]),
    (compute_critic_gradients, list(find_closed_form_losses()), [-1.0, 1.0], [0.5, 50.0]),
    (compute_critic_gradients, [LinexLoss], [0.0], [inf]),
    *ACTOR_CASES.values(),
    (compute_klac_actor_gradients, [2.0, "auto"]),
]


@pytest.mark.parametrize("array_type", CONVERTERS)
@pytest.mark.parametrize(
    "compute_gradients",
    [
        pytest.param(
            lambda convert, function=function, arguments=arguments: function(convert, *arguments),
            id="-".join(getattr(x, "__name__", str(x)) for x in (function, *arguments)),
        )
        for function, *axes in CASES
        for arguments in itertools.product(*axes)
    ],
)
def test_closed_form_gradient_equals_autograd(compute_gradients, array_type):
    for actual, expected in zip(*compute_gradients(CONVERTERS[array_type]), strict=True):
        assert expected.any()
        assert_close(torch.as_tensor(actual), expected)


def test_gradient_cases_cover_every_closed_form():
    assert {name for name in vars(actor) if re.fullmatch(r"compute_\w+_gradient", name)} == set(
        ACTOR_CASES
    )
    assert {LinexLoss, KLBallLoss} <= set(find_closed_form_losses())
