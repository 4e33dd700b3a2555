"""The public functions, composed from the packages below."""
