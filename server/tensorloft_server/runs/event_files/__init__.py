"""Reading TensorBoard's event files into series."""
