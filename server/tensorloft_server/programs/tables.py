"""Tables of programs."""
