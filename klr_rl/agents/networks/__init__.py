"""Function approximators, their inputs and outputs, and their optimizer."""
