"""From the arguments of `connect`, and the environment, to a session's options."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import platformdirs

from tensorloft._api.logged_values import as_number
from tensorloft._api.session import Options
from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._core.names import whole_number
from tensorloft._core.text import trimmed, unquoted
from tensorloft._core.units import size_bytes
from tensorloft._transport.credentials import Credentials, find_credentials
from tensorloft._transport.spool.folder import Spool

_CALL_WAIT_S: Final = 2.0
_FLUSH_WAIT_S: Final = 30.0
_CHECKPOINT_WAIT_S: Final = 300.0
_SPOOL_SIZE: Final = "50GB"
_YES: Final = ("1", "true", "yes", "on", "y")
_NO: Final = ("0", "false", "no", "off", "n")


def read_options(
    address: str | Sequence[str] | None,
    token: str | None,
    workspace: str | int | None,
    lane: str,
    ca_file: str | os.PathLike[str] | None,
    tls_name: str | None,
    retry_s: float | None,
    spool: str | os.PathLike[str] | None,
    spool_size: int | str | None,
    offline: bool,
    pickle_token: bool,
) -> Options:
    offline = bool(offline) or environment_flag("TENSORLOFT_OFFLINE", False)
    try:
        credentials = find_credentials(address, token, ca_file, tls_name)
    except Unavailable:
        if not offline:
            raise
        credentials = Credentials((), None, False, None)
    wait_s = _FLUSH_WAIT_S if retry_s is None else as_number(retry_s, "retry_s")
    if wait_s != wait_s:
        raise InvalidInput("retry_s is NaN; pass a number of seconds")
    chosen = os.environ.get("TENSORLOFT_WORKSPACE") if workspace is None else str(workspace)
    return Options(
        credentials,
        trimmed(chosen) or None,
        lane,
        _CALL_WAIT_S if retry_s is None else wait_s,
        wait_s,
        _CHECKPOINT_WAIT_S if retry_s is None else wait_s,
        find_spool(spool, spool_size),
        offline,
        bool(pickle_token),
    )


def find_spool(folder: str | os.PathLike[str] | None, size: int | str | None = None) -> Spool:
    folder = folder or unquoted(os.environ.get("TENSORLOFT_SPOOL"))
    path = Path(folder or platformdirs.user_state_path("tensorloft") / "spool")
    if size is None:
        size = unquoted(os.environ.get("TENSORLOFT_SPOOL_SIZE")) or _SPOOL_SIZE
    most_bytes = size_bytes(size) if isinstance(size, str) else size
    return Spool(
        Path(os.path.abspath(path.expanduser())),
        whole_number(most_bytes, "the size of the spool", range(2**63)),
    )


def environment_flag(name: str, default: bool) -> bool:
    text = unquoted(os.environ.get(name)).lower()
    if text not in ("", *_YES, *_NO):
        raise InvalidInput(f"{name} is {text[:80]!r}; set it to 1 or 0")
    return text in _YES if text else default
