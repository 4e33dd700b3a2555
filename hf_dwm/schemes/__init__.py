"""Watermarking schemes, behind the interfaces in `base`."""
