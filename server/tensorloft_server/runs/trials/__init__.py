"""Experiments, trials, their attempts, and the line that those form."""
