"""The sections of a trial's page. Each module works out what one template shows."""
