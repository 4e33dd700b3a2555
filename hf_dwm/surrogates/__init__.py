"""Dataset samples, surrogate networks and row hardness, for key creation."""
