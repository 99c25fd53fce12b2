"""Rendering a chat template, and finding who wrote which characters."""
