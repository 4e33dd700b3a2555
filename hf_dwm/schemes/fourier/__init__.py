"""Fourier triggers embedded in a model during training."""
