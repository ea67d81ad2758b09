"""The ways in which a blob's bytes reach the client. What a lane gives is verified above it."""
