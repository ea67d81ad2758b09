"""Attempts' output and system metrics, which are kept apart from the series."""
