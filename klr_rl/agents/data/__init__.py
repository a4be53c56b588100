"""Collecting and storing transitions."""
