"""Webhooks: telling other services what has happened."""
