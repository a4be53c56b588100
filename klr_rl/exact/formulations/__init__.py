"""Majorization-minimization, linear MDPs, control as inference and LQG control."""
