"""Train an agent, and compare what it learned with the exact solution."""
