"""How the off-policy agents depart from their policies to collect data."""
