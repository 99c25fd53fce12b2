"""Data files: finding them, opening them, and cutting each kind into blocks."""
