"""What is sent behind the caller: points, heartbeats and background saves."""
