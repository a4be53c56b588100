"""Targets, losses with their closed-form gradients, and the risk weight's schedule."""
