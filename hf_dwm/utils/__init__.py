"""Devices, processes, progress bars and output paths."""
