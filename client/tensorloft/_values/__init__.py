"""What a tree is: tensors, structure, manifests and blocks. The server uses these too."""
