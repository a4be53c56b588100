"""Settings, hyperparameters and the agent registry. Nothing here imports torch."""
