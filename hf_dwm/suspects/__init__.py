"""One adapter for each kind of suspect, behind one protocol."""
