"""Administration of the store: usage, checking, backup and moving."""
