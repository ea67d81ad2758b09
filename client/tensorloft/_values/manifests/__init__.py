"""Between a caller's tree and a manifest with its bytes."""
