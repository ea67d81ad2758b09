"""What client and server agree on, beside the protos."""

from typing import Final

WORKSPACE_HEADER: Final = "tensorloft-workspace"
IDENTITY_HEADER: Final = "tensorloft-workspace-identity"
"""A workspace's id and the microsecond at which it was made, which no other ever has together.

The server gives it in the trailers of a call that named a workspace. In a request it takes the
place of the name, which may since have gone to another workspace.
"""
KEEPALIVE_MS: Final = 20_000
CLIENT_PING_MS: Final = 2500
"""How often a client pings during a call, to tell a frozen server from a busy one."""

MOST_MORE_TAGS: Final = 100
"""In one `ReadScalarsRequest`."""
