"""The folder on this machine that keeps what the server has not yet acknowledged."""
