"""Training runs, validation, evaluation, statistics, studies and reports."""
