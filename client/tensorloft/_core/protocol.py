"""What client and server agree on, beside the protos."""

from typing import Final

WORKSPACE_HEADER: Final = "tensorloft-workspace"
KEEPALIVE_MS: Final = 20_000
