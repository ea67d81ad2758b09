"""What client and server agree on, beside the protos."""

from typing import Final

WORKSPACE_HEADER: Final = "tensorloft-workspace"
KEEPALIVE_MS: Final = 20_000
CLIENT_PING_MS: Final = 2500
"""How often a client pings during a call, to tell a frozen server from a busy one."""
