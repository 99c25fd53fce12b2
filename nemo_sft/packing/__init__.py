"""Lengths to packs, steps and ranks. NumPy only; no tokens."""
