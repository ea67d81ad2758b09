"""One signed POST to a webhook, and the rules for where it may go."""

import asyncio
import base64
import hmac
import ipaddress
import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final, NamedTuple

import aiohttp
from yarl import URL

from tensorloft._core.errors import InvalidInput
from tensorloft._core.text import unquoted

TIMEOUT_S: Final = 10

_LONGEST_URL: Final = 4096
# Clouds serve a machine's credentials on link-local addresses, and on these.
_METADATA: Final = frozenset(
    map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200"))
)
_FORBIDDEN: Final = "a link-local, multicast or cloud metadata address, which no webhook may call"


class Outcome(NamedTuple):
    """How a try went. `error` is empty if it worked, and never holds the URL or the reply."""

    error: str = ""
    retry_after_s: int = 0


class _ForbiddenAddress(Exception):
    """Raised in place of connecting."""


def clean_url(text: str) -> str:
    """Return a pasted URL, or raise `InvalidInput` without repeating it."""
    text = unquoted(text)
    with suppress(ValueError):
        url = URL(text)
        is_plain = text.isprintable() and " " not in text and len(text) <= _LONGEST_URL
        if is_plain and url.scheme in ("http", "https") and url.host and url.port:
            if is_forbidden(url.host):
                raise InvalidInput(
                    f"the URL's host is {_FORBIDDEN}; use the address of the service that receives "
                    "the webhook"
                )
            return text
    raise InvalidInput("the webhook's URL is not valid; write https://HOST/PATH, with no spaces")


def shown_url(text: str) -> str:
    """Return the URL without its user, path and query, any of which may be a credential."""
    url = URL(text)
    return f"{url.origin()}{'/...' if url.raw_path_qs != '/' else ''}"


def is_forbidden(host: str) -> bool:
    """Say whether `host` is an IP address that a webhook may not call. A name is not looked up."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_link_local or address.is_multicast or address in _METADATA


def shown_secret(secret: bytes) -> str:
    return f"whsec_{base64.b64encode(secret).decode()}"


def signature(secret: bytes, message_id: str, timestamp: str, body: bytes) -> str:
    """Sign as Standard Webhooks does, so that its libraries can verify."""
    digest = hmac.digest(secret, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


def post(url: str, secret: bytes, message: Mapping[str, Any], console_url: str) -> Outcome:
    """Try once to deliver what `events.compose` made. Takes about `TIMEOUT_S` at most."""
    link, timestamp = console_url + message["url"], str(int(time.time()))
    body = json.dumps({**message, "text": f"{message['text']}\n{link}", "url": link}).encode()
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "tensorloft",
        "webhook-id": message["id"],
        "webhook-timestamp": timestamp,
        "webhook-signature": signature(secret, message["id"], timestamp, body),
    }
    # The exceptions' own texts hold the URL.
    try:
        return asyncio.run(_post(URL(url), headers, body))
    except _ForbiddenAddress:
        return Outcome(f"the receiver's host name resolves to {_FORBIDDEN}")
    except TimeoutError:
        return Outcome(f"the receiver did not answer within {TIMEOUT_S} seconds")
    except aiohttp.ClientConnectorDNSError:
        return Outcome("the receiver's host name was not found")
    except aiohttp.ClientConnectorCertificateError:
        return Outcome(
            "the server does not trust the receiver's certificate; check the server's SSL_CERT_FILE"
        )
    except aiohttp.ClientSSLError:
        return Outcome("the TLS handshake failed; check that the receiver serves https")
    except aiohttp.ClientConnectorError:
        return Outcome("the server could not connect to the receiver")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Outcome(f"the request failed ({type(error).__name__})")


async def _post(url: URL, headers: Mapping[str, str], body: bytes) -> Outcome:
    async with (
        aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(socket_factory=_checked_socket),
            timeout=aiohttp.ClientTimeout(TIMEOUT_S),
            trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),  # For HTTPS_PROXY.
        ) as session,
        session.post(url, data=body, headers=headers, allow_redirects=False) as response,
    ):
        if 200 <= response.status < 300:
            return Outcome()
        note = ", a redirect, which is not followed" if 300 <= response.status < 400 else ""
        wait = response.headers.get("Retry-After", "")[:6]
        wait_s = int(wait) if wait.isdecimal() else 0
        return Outcome(f"the receiver answered with status {response.status}{note}", wait_s)


def _checked_socket(info: aiohttp.AddrInfoType) -> socket.socket:
    """Judge the address that is really used, since a name can be pointed elsewhere at any time."""
    family, kind, protocol, _, address = info
    if is_forbidden(address[0]):
        raise _ForbiddenAddress
    return socket.socket(family, kind, protocol)
