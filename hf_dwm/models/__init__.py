"""Loading, preprocessing and running torch models."""
