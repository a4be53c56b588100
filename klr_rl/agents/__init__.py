"""The agents KLQ, KLAC and KLPO. Users import them from `klr_rl`."""
