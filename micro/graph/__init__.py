"""The file-level model representation, its transformations, and training settings."""
