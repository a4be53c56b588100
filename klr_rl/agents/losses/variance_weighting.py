"""A critic's loss, weighted by a negative power of the TD error's variance at (s, a).

Otherwise the few states with large errors, such as those before a fall, take the critic's capacity.
The weight does not depend on s', so each pair's minimizer stays the same under any risk weight.
See β-NLL (Seitzer et al., arXiv 2203.09168) and DSAC-T (Duan et al., arXiv 2310.05858).
"""

from klr_rl.agents.networks.arrays import get_namespace
from klr_rl.agents.networks.scalars import Scalar, is_nonzero
from klr_rl.risk import Array

_MAX_LOG_VARIANCE, _MAX_ERROR_RATIO = 8.0, 30.0  # Bound the gradient of an outlier.
_VARIANCE_FLOOR = 0.1  # Bounds the weights.
_VARIANCE_LOSS_WEIGHT = 0.03  # Small, so that Q keeps the hidden layers.


def apply_variance_weights(
    gradient: Array, td_errors: Array, log_variances: Array, mean_variance: Scalar, exponent: float
) -> Array:
    """`gradient` of the other heads, weighted, and then that of the head `log_variances`.

    That head is relative to `mean_variance`, and maximizes a Gaussian likelihood.
    """
    xp = get_namespace(gradient)
    scale = mean_variance if is_nonzero(mean_variance) else 1.0
    variances = xp.exp(log_variances.clip(-_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE))
    weights = (variances + _VARIANCE_FLOOR) ** -exponent
    weights *= 1 / weights.mean()
    ratios = (td_errors * td_errors / (variances * (scale + 1e-20))).clip(0.0, _MAX_ERROR_RATIO)
    factor = _VARIANCE_LOSS_WEIGHT * scale**0.5 / gradient.shape[-1]
    return xp.concatenate([gradient * weights, (1 - ratios) * factor], axis=1)
