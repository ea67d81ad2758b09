"""Leases, which keep blobs from the collector while an upload or a backup needs them.

A lease is good for as long as its row exists. Expiry only allows the collector to remove the row.
"""

import math
import re
import secrets
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, TensorloftError
from tensorloft_server.contents.tables import leases, pins
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.storage.schema import now_us

_ID_BYTES: Final = 16
# Every call of a save runs some of these, and building a statement costs more than running it.
_MATCHES: Final = sa.and_(
    leases.c.id == sa.bindparam("lease"),
    leases.c.workspace_id.is_not_distinct_from(sa.bindparam("workspace", type_=sa.Integer)),
)
_BEGIN: Final = leases.insert()
_RENEW: Final = (
    leases.update()
    .values(expires_us=sa.bindparam("until"), sent_bytes=leases.c.sent_bytes + sa.bindparam("more"))
    .where(_MATCHES)
)
_EXPIRY: Final = sa.select(leases.c.expires_us).where(_MATCHES)
_END: Final = leases.delete().where(_MATCHES).returning(leases.c.sent_bytes)

Purpose: TypeAlias = Literal["upload", "rewriting", "collecting"]
"""An upload counts against the quota and may empty the trash. Collecting may use the reserve."""


@dataclass
class Lease:
    """An upload's claim on the blobs that it pins, or with no workspace a backup's on all."""

    id: str
    workspace_id: int | None
    renewed_at: float = -math.inf
    purpose: Purpose = "upload"

    @property
    def has_valid_id(self) -> bool:
        """The id is a caller's text, which PostgreSQL may refuse to compare."""
        return bool(re.fullmatch(f"[0-9a-f]{{{2 * _ID_BYTES}}}", self.id))

    def as_parameters(self) -> dict[str, object]:
        return {"lease": self.id if self.has_valid_id else "", "workspace": self.workspace_id}


class Leases:
    """Begins, renews and ends leases."""

    def __init__(self, runtime: Runtime) -> None:
        self._catalog = runtime.catalog
        self._has_bucket = runtime.blobs.local_path("") is None
        self._idle_s = runtime.settings.upload_idle_s
        self._pin = self._catalog.insert(pins).on_conflict_do_nothing()

    @contextmanager
    def transaction(self, *, collecting: bool = False) -> Iterator[sa.Connection]:
        """Yield a write transaction. Writers share the store, and the collector has it alone."""
        with self._catalog.write() as connection:
            self._catalog.lock(connection, "contents", shared=not collecting)
            yield connection

    def begin(self, connection: sa.Connection, workspace_id: int | None) -> Lease:
        lease = Lease(secrets.token_hex(_ID_BYTES), workspace_id, time.monotonic())
        row = {"id": lease.id, "workspace_id": workspace_id, "expires_us": self._expiry()}
        connection.execute(_BEGIN, {**row, "sent_bytes": 0})
        return lease

    def renew(self, connection: sa.Connection, lease: Lease, sent_bytes: int = 0) -> None:
        """Extend the lease and count `sent_bytes` to it, or raise `Conflict` if it is gone."""
        values = {**lease.as_parameters(), "until": self._expiry(), "more": sent_bytes}
        if not connection.execute(_RENEW, values).rowcount:
            raise Conflict("the upload is unknown or has expired; start the upload again")
        lease.renewed_at = time.monotonic()

    def keep_alive(self, lease: Lease) -> None:
        """Renew the lease if it is due. Cheap enough to call for every chunk."""
        if time.monotonic() - lease.renewed_at > self._idle_s / 4:
            with self.transaction() as connection:
                self.renew(connection, lease)

    def check(self, lease: Lease) -> None:
        """Raise `Conflict` if the lease is gone. It is renewed only if that is due."""
        with self._catalog.read() as connection:
            if not self.is_due(connection, lease):
                lease.renewed_at = time.monotonic()
        self.keep_alive(lease)

    def is_due(self, connection: sa.Connection, lease: Lease) -> bool:
        """Say whether the lease is gone, or has used a quarter of its time."""
        expires_us = connection.scalar(_EXPIRY, lease.as_parameters())
        return expires_us is None or expires_us < self.due_us()

    def due_us(self) -> int:
        """Return the time that a lease must outlast, or be renewed."""
        return now_us() + int(self._idle_s * 0.75e6)

    def pin(self, connection: sa.Connection, lease: Lease, blob_ids: Collection[int]) -> None:
        if blob_ids:
            connection.execute(
                self._pin,
                [{"lease_id": lease.id, "blob_id": blob_id} for blob_id in sorted(blob_ids)],
            )

    def end(self, connection: sa.Connection, lease: Lease) -> int:
        """Remove the lease, if it is there, and return the bytes that were sent under it."""
        return connection.scalar(_END, lease.as_parameters()) or 0

    @contextmanager
    def held(self, workspace_id: int | None, purpose: Purpose = "rewriting") -> Iterator[Lease]:
        """Hold a lease for the server's own work, however long that takes."""
        with self.transaction() as connection:
            lease = self.begin(connection, workspace_id)
        lease.purpose = purpose
        try:
            with self._renewing(lease):
                yield lease
        finally:
            with suppress(TensorloftError), self.transaction() as connection:
                self.end(connection, lease)  # Failing that, it expires.

    def while_writing(self, lease: Lease) -> AbstractContextManager[None]:
        """Keep the lease while a write blocks, as one to a distant bucket may for minutes."""
        return self._renewing(lease) if self._has_bucket else nullcontext()

    @contextmanager
    def _renewing(self, lease: Lease) -> Iterator[None]:
        renewing = Periodic("renewing a lease", self._idle_s / 4, lambda: self.keep_alive(lease))
        renewing.start()
        try:
            yield
        finally:
            renewing.stop()

    def _expiry(self) -> int:
        return now_us() + int(self._idle_s * 1e6)
