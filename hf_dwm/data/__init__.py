"""Opening datasets; decoding, perturbing and re-encoding one image."""
