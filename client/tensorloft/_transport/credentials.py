"""Finding the server and the token when the caller does not give them."""

import ipaddress
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import platformdirs

from tensorloft._core.discovery import CONNECTION_FILE, DEFAULT_PORT, default_data_folder
from tensorloft._core.errors import InvalidInput, Unavailable
from tensorloft._core.text import trimmed, unquoted

_ADDRESS: Final = re.compile(
    r"(?:(?P<scheme>grpcs?|https?)://|dns:///)?"
    r"(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?/?"
)
_TLS_PREFIX: Final = "grpcs://"
_PLAIN_PREFIX: Final = "grpc://"


@dataclass(frozen=True)
class Credentials:
    """Where the server is, and how to trust it and be trusted by it."""

    addresses: tuple[str, ...]
    """Each is `host:port`."""
    token: str | None = field(repr=False)
    tls: bool
    ca_file: Path | None
    tls_name: str | None = None
    """The name to expect on the certificate, if not the address's own."""
    is_from_login: bool = False
    is_token_left_behind: bool = False
    """It came from a pickle without its token, and none was found here."""
    is_plaintext_chosen: bool = False
    """The address says `grpc://`, or is that of a server whose data folder is on this machine."""

    def check_safe_for_password(self) -> None:
        """Raise `InvalidInput` if a password would cross a network in the clear, unasked."""
        remote = [each for each in self.addresses if not _is_loopback(each)]
        if remote and not (self.tls or self.is_plaintext_chosen):
            raise InvalidInput(
                f"the password would be sent to {remote[0]} unencrypted; write the address as "
                f"{_TLS_PREFIX}{remote[0]} for TLS, or as {_PLAIN_PREFIX}{remote[0]} if you trust "
                "the network"
            )


def login_file() -> Path:
    """Where `tensorloft login` keeps `address`, `token` and `ca_file`, as JSON."""
    return platformdirs.user_config_path("tensorloft") / "login.json"


def find_credentials(
    address: str | Sequence[str] | None,
    token: str | None,
    ca_file: str | os.PathLike[str] | None,
    tls_name: str | None = None,
) -> Credentials:
    """Fill what is missing from the environment, a saved login, then a local server's file.

    A saved token goes only to the server that it was saved for.
    """
    joined = address if address is None or isinstance(address, str) else ",".join(address)
    where = unquoted(joined) or unquoted(os.environ.get("TENSORLOFT_ADDRESS"))
    token = unquoted(token) or unquoted(os.environ.get("TENSORLOFT_TOKEN"))
    token = re.sub(r"(?i)^bearer\s+", "", token)
    authority = os.fspath(ca_file or unquoted(os.environ.get("TENSORLOFT_CA_FILE")))
    tls_name = trimmed(tls_name) or unquoted(os.environ.get("TENSORLOFT_TLS_NAME"))
    local_file = default_data_folder() / CONNECTION_FILE
    is_from_login = is_local = False
    for path in login_file(), local_file:
        if where and token:
            break
        saved = _read_saved(path)
        if saved and (not where or same_server(where, saved["address"])):
            is_from_login |= not where and path != local_file
            is_local |= not where and path == local_file
            where = where or saved["address"]
            token = token or trimmed(saved.get("token"))
            authority = authority or saved.get("ca_file") or ""
            tls_name = tls_name or saved.get("tls_name")
    if not where:
        raise Unavailable(
            f"no server was found: {local_file} does not exist. Start one with `tensorloft serve`, "
            "or name one with `tensorloft login` or TENSORLOFT_ADDRESS and TENSORLOFT_TOKEN"
        )
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput(
            "the token contains characters that are not valid in a token; copy it again"
        )
    addresses, tls = parse_addresses(where)
    ca_path = Path(authority).expanduser() if authority else None
    tls = tls or bool(ca_path or tls_name)
    return Credentials(
        addresses,
        token or None,
        tls,
        ca_path,
        tls_name or None,
        is_from_login,
        is_plaintext_chosen=is_local or _PLAIN_PREFIX in where.lower(),
    )


def parse_addresses(text: str) -> tuple[tuple[str, ...], bool]:
    """Return each `host:port` of a comma-separated list, and whether any asks for TLS."""
    addresses, tls = [], False
    for part in filter(None, map(trimmed, re.split("[,;\n]", text))):
        match = _ADDRESS.fullmatch(part.lower())
        if not match or not 0 < int(match["port"] or DEFAULT_PORT) < 65536:
            raise InvalidInput(
                f"{part!r} is not a server address; write HOST:PORT, or {_TLS_PREFIX}HOST:PORT "
                "for TLS"
            )
        port = int(match["port"] or (443 if match["scheme"] == "https" else DEFAULT_PORT))
        addresses.append(f"{match['host']}:{port}")
        tls |= match["scheme"] in ("grpcs", "https")
    if not addresses:
        raise InvalidInput(f"{text!r} names no server; write HOST:PORT")
    return tuple(dict.fromkeys(addresses)), tls


def same_server(one: str, other: str) -> bool:
    def normal(text: str) -> set[str]:
        return {re.sub("^localhost:", "127.0.0.1:", each) for each in parse_addresses(text)[0]}

    return normal(one) <= normal(other)


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _read_saved(path: Path) -> Mapping[str, str] | None:
    try:
        saved = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read {path} ({error}); correct or delete it") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("address"), str):
        raise InvalidInput(f"{path} has no address; correct or delete it")
    return {key: value for key, value in saved.items() if isinstance(value, str)}
