"""`TabularMDP`, and its converters from tables, arrays and environments."""
