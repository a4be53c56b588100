"""Readers of CSV tables and grid maps, and the export of results."""
