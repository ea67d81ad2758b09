"""Users, tokens and workspaces."""
