"""A stored tree as a weights file, which `pull` and the console both write."""
