"""Adam on supplied gradients."""

import torch
from torch.testing import assert_close

from klr_rl.agents.networks.adam import Adam
from tests.agents.helpers import (
    sample_normal,
)


def test_adam_equals_torch_optim():
    parameter, expected = sample_normal(9), sample_normal(9).requires_grad_()
    adam, reference = Adam([parameter]), torch.optim.Adam([expected], lr=0.1)
    for step in range(5):
        expected.grad = sample_normal(9, seed=step)
        adam.step([expected.grad.clone()], 0.1)
        reference.step()
    assert_close(parameter, expected.detach())
