"""`FusedMLP`, and the `Network` methods that it inherits."""

import copy

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from klr_rl.agents.networks.fused_mlp import FusedMLP
from tests.agents.helpers import (
    build_random_network,
    sample_normal,
)


@pytest.mark.parametrize("shape", [(3, 70_001), (2, 3, 70_001)])
def test_forward_in_chunks_equals_single_pass(shape):
    network, x = build_random_network(), sample_normal(*shape)
    assert_close(torch.as_tensor(network(x.numpy())), network.forward_with_cache(x)[0])


def test_deepcopy_uses_copied_parameters():
    network, x = build_random_network(), sample_normal(3, 4).numpy()
    before = network(x)
    duplicate = copy.deepcopy(network)
    duplicate.flat.data.zero_()
    assert not duplicate(x).any()
    assert np.array_equal(network(x), before)


def test_rescale_output_layer_is_affine_in_selected_outputs():
    network, x = build_random_network(), sample_normal(3, 4).numpy()
    before = network(x)
    network.rescale_output_layer(slice(1), 1.5, -2.0)
    np.testing.assert_allclose(network(x), before * [[1.5], [1]] + [[-2], [0]], atol=1e-5)


def test_amplify_mean_gradient_scales_only_shared_component():
    network = FusedMLP([3, 4, 3], np.random.default_rng(0))
    x, upstream = sample_normal(3, 5).numpy(), sample_normal(1, 3, 5, seed=1).numpy()
    network.backward(network.forward_with_cache(x)[1], upstream)
    network.amplify_mean_gradient(slice(2), 6.0)
    amplified = network.get_gradients()[0].clone()
    upstream[:, :2] += 6 * upstream[:, :2].mean(axis=1, keepdims=True)
    network.backward(network.forward_with_cache(x)[1], upstream)
    assert_close(
        amplified, network.get_gradients()[0]
    )  # The last layer is still 0, so none reaches the first.
