"""Clean-label backdoor triggers on a few carrier rows of a dataset."""
