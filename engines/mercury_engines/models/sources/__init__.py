"""Finds a model's files, on a disk, a hub or an object store. Nothing here imports torch."""
