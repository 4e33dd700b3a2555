"""The stored formats: the tensor container and the readers of released versions."""
