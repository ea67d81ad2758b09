"""The `tensorloft` command."""
