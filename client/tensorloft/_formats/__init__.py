"""Weights files, and the table of their tensors."""
