"""The training loop, and one module for each agent."""
