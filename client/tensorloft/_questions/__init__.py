"""Questions that the server answers next to the bytes."""
