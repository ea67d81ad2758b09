"""Users, tokens, workspaces and roles."""
