"""A `Network` as a differentiable torch function, for users' own losses."""

from typing import Any

import torch

from klr_rl.agents.networks.network import Network


class _NetworkFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, network: Network, x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        context.network, context.x = network, x.detach()
        return network(context.x)

    @staticmethod
    def backward(context: Any, grad_output: torch.Tensor) -> tuple[Any, ...]:
        """Repeats the forward pass, since a backward pass may consume its cache."""
        network = context.network
        cache = network.forward_with_cache(context.x, is_training=False)[1]
        grad_x = network.backward(cache, grad_output, to_input=True)
        return None, grad_x, *(gradient.clone() for gradient in network.get_gradients())


def apply_network(network: Network, x: torch.Tensor) -> torch.Tensor:
    """`network(x)` in evaluation mode, with gradients to `x` and to the parameters."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return network(x)
    return _NetworkFunction.apply(network, x, *network.get_parameters())
