"""One version from several processes: each commits a part, and the last of them joins the parts."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import (
    WIRE_ERRORS,
    Conflict,
    InvalidInput,
    NotFound,
    QuotaExceeded,
    StorageFull,
    TensorloftError,
    wire_error,
)
from tensorloft._core.limits import RANKS
from tensorloft._values.blocks import View
from tensorloft._values.manifests.joining import join
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft_server.contents.leases import Lease
from tensorloft_server.contents.pieces import Unreadable
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.tables import leases
from tensorloft_server.contents.trust import Trust
from tensorloft_server.storage.catalog import AnyRow, Catalog
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees import manifests, versions
from tensorloft_server.trees.checkpoints import Checkpoints, Committed
from tensorloft_server.trees.outlines import Outlines
from tensorloft_server.trees.tables import expired_saves, rank_parts
from tensorloft_server.trees.versions import Metric, NewVersion, Retention, StoredVersion

_FAILURE_CHARACTERS: Final = 2000
_REPORT_US: Final = 3_600_000_000
"""A rank's lack of room is remembered this long, as the others may still be uploading."""
_FAILURES: Final = InvalidInput, NotFound, QuotaExceeded, StorageFull
"""What ends the save for every rank."""
_NO_ROOM: Final = tuple(WIRE_ERRORS[each].reason for each in (QuotaExceeded, StorageFull))
LACKS_ROOM: Final = sa.or_(*map(rank_parts.c.failure.startswith, _NO_ROOM))
_STATES: Final = sa.select(*rank_parts.c["rank", "rank_count", "lease_id", "failure"]).where(
    rank_parts.c.request_key == sa.bindparam("key")
)
_IS_OWN: Final = sa.and_(
    rank_parts.c.request_key == sa.bindparam("key"), rank_parts.c.rank == sa.bindparam("index")
)
_OWN_PART: Final = (
    sa.select(*leases.c["id", "workspace_id"], rank_parts.c.failure).join(rank_parts).where(_IS_OWN)
)
_FORGET_DELETED: Final = expired_saves.delete().filter_by(request_key=sa.bindparam("key"))


@dataclass(frozen=True)
class Rank:
    """One of the processes that save a version together."""

    save_id: str
    index: int
    count: int
    first_rank_wins: bool = False

    def __post_init__(self) -> None:
        RANKS.check(self.count, "the save")
        if not self.save_id or not 0 <= self.index < self.count:
            raise InvalidInput(
                f"rank {self.index} of {self.count} cannot save; pass a rank from 0, below the "
                "number of ranks, and a save id that they all share"
            )

    def request_key(self, new: NewVersion) -> bytes:
        tree = new.name or new.trial_id
        return versions.key_of("ranks", new.workspace_id, tree, new.step, self.save_id)


class RankedSaves:
    """Keeps each rank's part, and publishes the version when the last has come."""

    def __init__(
        self,
        catalog: Catalog,
        checkpoints: Checkpoints,
        byte_store: Contents,
        trust: Trust,
        outlines: Outlines,
    ) -> None:
        self._trust = trust
        self._checkpoints = checkpoints
        self._catalog = catalog
        self._leases = byte_store.leases
        self._values = byte_store.values
        self._outlines = outlines
        self._joining: dict[bytes, Lease] = {}
        """For each save whose parts this replica is joining, the upload whose commit does that."""

    def commit(
        self, lease: Lease, new: NewVersion, rank: Rank, manifest: bytes | bytearray
    ) -> tuple[Committed | None, bytes]:
        """Keep this rank's part. Return the version if it was the last, and its fingerprint."""
        key = rank.request_key(new)
        part = manifests.check_sent(manifest, complete=False)
        fingerprint = new.fingerprint(part.digest)
        if part.values:
            with suppress(Conflict):  # The lease is gone, and the transaction finds out why.
                self._values.store(lease, part.values)
        with self._leases.transaction() as connection:
            self._catalog.lock(connection, key.hex())
            if made := versions.made_by(connection, key, fingerprint, rank.index):
                self._leases.end(connection, lease)
                return Committed(made), fingerprint
            self._leases.renew(connection, lease)
            self._remove_part(connection, key, rank, but=lease)
            connection.execute(_FORGET_DELETED, {"key": versions.deleted_key(key)})
            connection.execute(
                rank_parts.insert(),
                {
                    "request_key": key,
                    "rank": rank.index,
                    "rank_count": rank.count,
                    "lease_id": lease.id,
                    "fingerprint": fingerprint,
                    "metadata_json": new.metadata_json,
                    "manifest": part.data,
                    "details_json": _details(new),
                },
            )
            if _missing(connection.execute(_STATES, {"key": key}).all(), rank):
                return None, fingerprint
        # Ranks commit again when a join is long, in case it has died. One join is enough.
        if self._joining.setdefault(key, lease) is not lease:
            return None, fingerprint
        try:
            publish = partial(self._publish, key, new, rank, lease)
            return self._trust.publish(publish, lease), fingerprint
        except _FAILURES as error:
            with suppress(StorageFull), self._leases.transaction() as connection:
                failure = _failure(wire_error(error).reason, str(error))
                connection.execute(rank_parts.update().where(_of(key)).values(failure=failure))
            raise
        finally:
            del self._joining[key]

    def poll(
        self, lease: Lease, new: NewVersion, rank: Rank, fingerprint: bytes
    ) -> tuple[StoredVersion | None, list[int]]:
        """Return the version if it has appeared, or else the ranks that are still to commit."""
        key = rank.request_key(new)
        with self._catalog.read() as connection:
            parts = connection.execute(_STATES, {"key": key}).all()
            own = next((part for part in parts if part.rank == rank.index), None)
            if own is None or own.lease_id != lease.id:  # The parts go when the version comes.
                for each in key, versions.deleted_key(key):
                    if made := versions.made_by(connection, each, fingerprint, rank.index):
                        return made, []
                raise Conflict(
                    f"the part of rank {rank.index} has expired, or another process with that "
                    "rank has replaced it; save the part again"
                )
            if own.failure:
                raise _error(own.failure)
            for other, _, _, failure in parts:
                if failure and failure.startswith(_NO_ROOM):
                    error = _error(failure)
                    raise type(error)(f"rank {other} has not been able to save its part: {error}")
            missing = _missing(parts, rank)
            is_due = self._leases.is_due(connection, lease)
        if is_due:
            with self._leases.transaction() as connection:
                if not versions.made_by(connection, key, None):
                    self._leases.renew(connection, lease)
        return None, missing

    def report(self, new: NewVersion, rank: Rank, reason: str, message: str) -> None:
        """Put a rank's lack of room in the place of its part or, with no reason, take that back."""
        if reason and reason not in _NO_ROOM:
            raise InvalidInput(f"the reason is {reason[:80]!r}; pass {' or '.join(_NO_ROOM)}")
        key = rank.request_key(new)

        def lacks_room(connection: sa.Connection) -> bool:
            own = connection.execute(_OWN_PART, {"key": key, "index": rank.index}).first()
            return bool(own and own.failure and own.failure.startswith(_NO_ROOM))

        with self._catalog.read() as connection:
            if not (reason or lacks_room(connection)):
                return
        with self._leases.transaction() as connection:
            self._catalog.lock(connection, key.hex())
            if reason or lacks_room(connection):
                self._remove_part(connection, key, rank)
            if reason and not versions.made_by(connection, key, None):
                row = {"request_key": key, "rank": rank.index, "rank_count": rank.count}
                empty = {"fingerprint": b"", "metadata_json": "", "manifest": b""}
                lease_id = self._leases.begin(connection, new.workspace_id).id
                lasting = leases.update().values(expires_us=now_us() + _REPORT_US)
                connection.execute(lasting.where(leases.c.id == lease_id))
                failed = {"lease_id": lease_id, "failure": _failure(reason, message)}
                connection.execute(rank_parts.insert(), {**row, **empty, **failed})

    def _remove_part(
        self, connection: sa.Connection, key: bytes, rank: Rank, but: Lease | None = None
    ) -> None:
        """Its upload ends with it, or a quota would go on counting that."""
        which = {"key": key, "index": rank.index}
        if own := connection.execute(_OWN_PART, which).first():
            connection.execute(rank_parts.delete().where(_IS_OWN), which)
            if not but or own.id != but.id:
                self._leases.end(connection, Lease(own.id, own.workspace_id))

    def _publish(self, key: bytes, new: NewVersion, rank: Rank, lease: Lease) -> Committed | None:
        in_order = sa.select().where(_usable(key)).order_by(rank_parts.c.rank)
        listing = in_order.add_columns(
            *rank_parts.c["lease_id", "fingerprint", "metadata_json", "details_json"]
        )
        with self._catalog.read() as connection:
            parts = connection.execute(listing).all()
            if len(parts) < rank.count:
                return None
            one_by_one = in_order.add_columns(rank_parts.c.manifest).execution_options(yield_per=1)
            in_rows: dict[bytes, View] = {}
            parsed = _parsed(connection.scalars(one_by_one), in_rows)
            joined = join(parsed, first_rank_wins=rank.first_rank_wins)
        try:
            read = partial(self._outlines.leaves, new.workspace_id, in_rows)
            manifest = manifests.check(joined, in_rows, read)
        except NotFound:
            return None  # The lease that held a large leaf has ended, and its part with it.
        except Unreadable as error:
            raise Conflict(f"a large value of the save is damaged: {error}; save again") from None
        with (
            self._values.holding(new.workspace_id, manifest.values),
            self._leases.transaction() as connection,
        ):
            self._catalog.lock(connection, key.hex())
            if connection.execute(listing).all() != parts:
                return None  # A rank has given up, or the one that changed them is publishing.
            users = {json.loads(part.details_json).get("created_by", "") for part in parts}
            self._trust.require(connection, new.workspace_id, list(manifest.piece_sizes), users)
            ended = (Lease(part.lease_id, lease.workspace_id) for part in parts)
            new, attempt_ids = _merged(self._checkpoints.place(connection, new), parts)
            return self._checkpoints.add(
                connection,
                new,
                manifest,
                attempt_ids,
                request_key=key,
                fingerprints=b"".join(part.fingerprint for part in parts),
                sent_bytes=sum(self._leases.end(connection, each) for each in ended),
            )


def _missing(parts: Sequence[AnyRow], rank: Rank) -> list[int]:
    """Return the ranks that have no usable part among these rows of `_STATES`."""
    counts = {other: count for other, count, _, failure in parts if failure is None}
    for other, count in counts.items():
        if count != rank.count:
            raise InvalidInput(
                f"rank {other} says that {count} ranks are saving, and rank {rank.index} says "
                f"{rank.count}; pass the same world size on every rank"
            )
    return [other for other in range(rank.count) if other not in counts]


def _parsed(stored: Iterable[bytes], in_rows: dict[bytes, View]) -> Iterator[Manifest]:
    """Yield the parts with stand-ins. One that an earlier release kept adds to `in_rows`."""
    for row in map(manifests.Row.decode, stored):
        in_rows.update(row.leaves)
        yield Manifest.FromString(row.data)


def _failure(reason: str, message: str) -> str:
    return f"{reason}\n{message[:_FAILURE_CHARACTERS]}".replace("\0", "")


def _error(failure: str) -> TensorloftError:
    reason, _, text = failure.partition("\n")
    errors = (kind(text) for kind, wire in WIRE_ERRORS.items() if wire.reason == reason)
    return next(errors, InvalidInput(failure))


def _details(new: NewVersion) -> str:
    rule = new.retention and {**vars(new.retention), "metric": vars(new.retention.metric)}
    details = {"trial_id": new.trial_id, "attempt_id": new.attempt_id, "metrics": new.metrics}
    saver = {"created_by": new.created_by, "save_time": new.save_time}
    return json.dumps({**details, **saver, "retention": rule})


def _merged(new: NewVersion, parts: Sequence[AnyRow]) -> tuple[NewVersion, list[int]]:
    """Return what the ranks say of the version, the lowest's word first, and their attempts."""
    attempt_ids: list[int] = []
    for part in reversed(parts):
        said = json.loads(part.details_json)
        new = replace(
            new,
            metadata_json=part.metadata_json,
            metrics={**new.metrics, **said.get("metrics", {})},
            created_by=said.get("created_by", new.created_by),
        )
        if new.trial_id is None or said.get("trial_id") != new.trial_id:
            continue
        if rule := said["retention"]:
            new = replace(new, retention=Retention(**{**rule, "metric": Metric(**rule["metric"])}))
        if said["attempt_id"]:
            attempt_ids.append(said["attempt_id"])
            save_time = said.get("save_time", new.save_time)  # It goes with that attempt's clock.
            new = replace(new, attempt_id=said["attempt_id"], save_time=save_time)
    return new, attempt_ids


def _of(key: bytes) -> sa.ColumnElement[bool]:
    return rank_parts.c.request_key == key


def _usable(key: bytes) -> sa.ColumnElement[bool]:
    return sa.and_(_of(key), rank_parts.c.failure.is_(None))
