"""Renders a plan as text, JSON and HTML."""
