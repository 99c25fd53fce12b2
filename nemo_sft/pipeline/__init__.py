"""Rows to examples and outcomes, in this process, in workers or on Ray."""
