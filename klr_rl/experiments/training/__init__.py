"""Resumable training runs, and the selection of their best agent."""
