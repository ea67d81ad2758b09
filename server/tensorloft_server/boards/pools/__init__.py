"""Where boards run."""
