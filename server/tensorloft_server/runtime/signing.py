"""Claims that any replica can check without asking the database."""

import base64
import hmac
import json
import time
from typing import Any

from tensorloft._core.errors import Unauthenticated


class Signer:
    """Signs and verifies claims with the store's secret."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret

    def sign(self, purpose: str, claim: Any, lifetime_s: float | None = None) -> str:
        """Return URL-safe text that proves the JSON value `claim`. It does not hide it."""
        expires = None if lifetime_s is None else time.time() + lifetime_s
        body = _encode(json.dumps([claim, expires], separators=(",", ":")).encode())
        return f"{body}.{self._signature(purpose, body)}"

    def verify(self, purpose: str, text: str) -> Any:
        """Return the claim that was signed for `purpose`, or raise `Unauthenticated`."""
        body, _, signature = text.partition(".")
        if not text.isascii() or not hmac.compare_digest(signature, self._signature(purpose, body)):
            raise Unauthenticated(f"the {purpose} is not valid; ask for a new {purpose}")
        claim, expires = json.loads(base64.urlsafe_b64decode(body + "=="))
        if expires is not None and expires < time.time():
            raise Unauthenticated(f"the {purpose} has expired; ask for a new {purpose}")
        return claim

    def _signature(self, purpose: str, body: str) -> str:
        return _encode(hmac.digest(self._secret, f"{purpose}\n{body}".encode(), "sha256"))


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
