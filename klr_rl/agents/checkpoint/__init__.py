"""The checkpoint format, and its migrations."""
