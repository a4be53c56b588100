"""The environments that are registered under `klr_rl/`."""
