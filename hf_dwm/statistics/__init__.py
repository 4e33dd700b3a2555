"""Exact tests and the keyed random stream, in NumPy alone."""
