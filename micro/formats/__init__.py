"""Codecs for models, training info and checkpoints."""
