"""Experiments, trials and their series."""
