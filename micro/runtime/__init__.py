"""Runs programs on the host."""
