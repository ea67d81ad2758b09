"""Trees and their versions."""
