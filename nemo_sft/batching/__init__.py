"""Collators and batch layouts."""
