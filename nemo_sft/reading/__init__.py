"""Sources to rows, and rows to conversations."""
