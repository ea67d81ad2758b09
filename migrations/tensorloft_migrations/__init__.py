"""Alembic revisions of the catalog, applied when the server starts."""
