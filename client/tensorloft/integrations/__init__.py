"""Training frameworks, a module each. Only that module imports its framework."""
