"""A tree's containers, keys and paths, apart from its tensors."""
