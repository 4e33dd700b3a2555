"""The key, its file, and its record of copies."""
