"""Processor architectures, boards and their file systems."""
