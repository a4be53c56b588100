"""Backward induction, Newton's method and the undiscounted solver, behind `solve`."""
