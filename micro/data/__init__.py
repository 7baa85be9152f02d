"""Reads data sets, and matches them with a model's inputs and outputs."""
