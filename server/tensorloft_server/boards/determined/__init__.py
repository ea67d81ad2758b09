"""Determined's TensorBoard API, over our own domains."""
