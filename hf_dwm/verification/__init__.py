"""Blind querying, and the verdict."""
