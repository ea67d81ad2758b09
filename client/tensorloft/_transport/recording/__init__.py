"""Watching this process for its attempts: what it prints, and how its machine is doing."""
