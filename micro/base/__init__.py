"""Errors, limits, argument validation and file access. Imports no other micro package."""
