"""Stored runs of a study, their statistics, and hyperparameter search."""
