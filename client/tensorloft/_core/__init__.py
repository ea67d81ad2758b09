"""What every layer and the server share: errors, limits, names and refs, units and settings."""
