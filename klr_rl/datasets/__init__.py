"""Logged transitions: their checks, their files, and recording them. None of it needs torch."""
