"""Applying a scheme's editor to datasets, files and training batches."""
