"""The byte store: contents, the packs that hold them, leases, and the collector."""
