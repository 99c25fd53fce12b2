"""Lightning's DataModule and module."""
