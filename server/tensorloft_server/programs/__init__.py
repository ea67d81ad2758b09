"""Statistics, diffs and programs, computed next to the bytes."""
