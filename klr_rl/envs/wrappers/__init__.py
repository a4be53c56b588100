"""Wrappers that add noise or change physical parameters."""
