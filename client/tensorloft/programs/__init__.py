"""Small functions over trees, run by the server."""
