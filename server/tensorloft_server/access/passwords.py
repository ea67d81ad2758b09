"""Hashing passwords with argon2, and slowing those who guess them."""

import functools
import hashlib
import math
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import argon2
import sqlalchemy as sa

from tensorloft._core.errors import InvalidInput, QuotaExceeded, Unavailable
from tensorloft._core.limits import PASSWORD_BYTES
from tensorloft._core.names import utf8
from tensorloft._core.text import trimmed
from tensorloft_server.access.tables import login_failures
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us

# Determined's client sends only this digest of a password, so the digest is what argon2 is given.
_DETERMINED_SALT: Final = b"GubPEmmotfiK9TMD6Zdw"
_SHORTEST: Final = 8
_FREE_FAILURES: Final = 5
_LONGEST_WAIT_S: Final = 60
_FORGET_US: Final = 3600 * 10**6
# A hash takes 64 MiB and anyone may ask for one, so few run at once and few may wait.
_MOST_HASHING: Final = 2
_MOST_WAITING: Final = 32


def prehash(password: str) -> str:
    """Return the digest that stands for `password`. Spaces around a password are no part of it."""
    encoded = utf8(trimmed(password), "the password")
    PASSWORD_BYTES.check(len(encoded), "the password")
    return hashlib.sha512(_DETERMINED_SALT + encoded).hexdigest()


class Passwords:
    """Hashes and verifies passwords, a few at a time, and counts failed logins."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._hasher = argon2.PasswordHasher()
        self._waiting = threading.Semaphore(_MOST_WAITING)
        self._hashing = threading.Semaphore(_MOST_HASHING)

    def hash(self, password: str) -> str:
        """Return what to store for a new password, or raise `InvalidInput` if it is too short."""
        if len(trimmed(password)) < _SHORTEST:
            raise InvalidInput(f"the password is too short; use at least {_SHORTEST} characters")
        with self._hashing_slot():
            return self._hasher.hash(prehash(password))

    def verify(self, folded_name: str, stored_hash: str | None, prehashed: str) -> bool:
        """Return whether the password is right, in the same time whether or not there is one.

        Raises `QuotaExceeded`, without looking at the password, while the name must wait.
        """
        with self._hashing_slot():
            # Counted first and taken back on success, or guesses sent together would all be free.
            self._count_failure(folded_name)
            try:
                self._hasher.verify(stored_hash or self._dummy_hash, prehashed)
            except argon2.exceptions.VerificationError:
                return False
            with self._catalog.write() as connection:
                clear_login_failures(connection, folded_name)
            return True

    @functools.cached_property
    def _dummy_hash(self) -> str:
        return self._hasher.hash(secrets.token_bytes())

    def _count_failure(self, folded_name: str) -> None:
        row = login_failures.c
        key = _name_digest(folded_name)
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "login failures")
            now = now_us()
            connection.execute(login_failures.delete().where(row.last_us < now - _FORGET_US))
            earlier = sa.select(row.failures, row.last_us).where(row.name_digest == key)
            failures, last_us = connection.execute(earlier).first() or (0, 0)
            if failures >= _FREE_FAILURES:
                wait_s = min(2 ** (failures - _FREE_FAILURES), _LONGEST_WAIT_S)
                if (left_s := wait_s - (now - last_us) / 1e6) > 0:
                    raise QuotaExceeded(
                        "too many failed logins for this user name; try again in "
                        f"{math.ceil(left_s)} s"
                    )
            counted = {"failures": failures + 1, "last_us": now}
            insert = self._catalog.insert(login_failures).values(name_digest=key, **counted)
            connection.execute(
                insert.on_conflict_do_update(index_elements=[row.name_digest], set_=counted)
            )

    @contextmanager
    def _hashing_slot(self) -> Iterator[None]:
        if not self._waiting.acquire(blocking=False):
            raise Unavailable("the server is busy checking other passwords; try again")
        try:
            with self._hashing:
                yield
        finally:
            self._waiting.release()


def clear_login_failures(connection: sa.Connection, folded_name: str) -> None:
    key = _name_digest(folded_name)
    connection.execute(login_failures.delete().where(login_failures.c.name_digest == key))


def _name_digest(folded_name: str) -> bytes:
    return hashlib.sha256(folded_name.encode()).digest()
