"""Metrics, removal attacks and rehearsal."""
