"""Secret signs and their exact test: what the schemes that draw signs share."""
