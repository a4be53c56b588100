"""The numba loops of the Bellman backup and of the linear solver."""
