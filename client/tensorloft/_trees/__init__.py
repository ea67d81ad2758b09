"""Pytrees: their structure, and saving and loading them."""
