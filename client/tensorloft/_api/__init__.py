"""`Loft` and `Trial`, and the operations that they delegate to."""
