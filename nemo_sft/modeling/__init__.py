"""Packed attention, the isolation check and the loss."""
