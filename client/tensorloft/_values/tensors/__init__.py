"""Single tensors: dtypes, memory, DLPack and the frameworks."""
