"""Faint, content-dependent filters with a secret sign for each class."""
