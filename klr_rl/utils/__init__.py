"""Validation, file input and output, and adapters to other libraries."""
