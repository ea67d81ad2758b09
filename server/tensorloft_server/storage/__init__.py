"""The catalog and the blob store."""
