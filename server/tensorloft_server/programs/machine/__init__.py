"""The auto-batching machine. It runs in a process of its own, and imports nothing of the server."""
