"""The points of trials: how they are stored, and how they are read."""
