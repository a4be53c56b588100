"""The tail of the whole return: CVaR and EVaR."""
