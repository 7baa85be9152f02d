"""Memory constraints, the footprint of an export on a board, and suggested settings that fit."""
