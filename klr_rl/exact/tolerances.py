"""The floating-point constants that the NumPy operator and the kernels must agree on."""

import sys

DEFAULT_TOL = 1e-8
EPSILON = sys.float_info.epsilon
TIE_RTOL = 8 * EPSILON  # Action values this close in relative terms differ by rounding alone.
# The diagonal of I in I − J, so that a recurrent chain is not singular at γ = 1.
REGULARIZED_DIAGONAL = 1 + 4 * EPSILON
