"""Shortcuts for finding who wrote what, each checked against a real render."""
