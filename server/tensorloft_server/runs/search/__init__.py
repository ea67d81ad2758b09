"""Selecting and sorting trials."""
