"""Solving a partially observable model on its beliefs."""
