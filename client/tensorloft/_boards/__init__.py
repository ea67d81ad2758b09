"""TensorBoard tasks."""
