"""Pairs of hard rows, of which a secret sign withholds one. No pixel changes."""
