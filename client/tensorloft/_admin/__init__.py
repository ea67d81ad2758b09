"""Care of the store, from the client."""
