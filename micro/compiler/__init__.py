"""Turns a network and its training settings into a verified program over one arena."""
