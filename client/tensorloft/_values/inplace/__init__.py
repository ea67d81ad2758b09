"""Writing stored tensors into arrays that the caller already has."""
