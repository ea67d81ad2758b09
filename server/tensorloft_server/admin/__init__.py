"""Care of the store: space, collection, checking, backup and moving."""
