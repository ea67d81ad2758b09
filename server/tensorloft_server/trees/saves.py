"""Saving: name the missing pieces, take those, and publish the version in one transaction."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from tensorloft._core.errors import Conflict, InvalidInput, NotFound, Unauthenticated
from tensorloft._values.blocks import View
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.leases import Lease
from tensorloft_server.contents.patching import Patching
from tensorloft_server.contents.pieces import locate, select_by_digest
from tensorloft_server.contents.receiving import receive
from tensorloft_server.contents.service import Contents
from tensorloft_server.contents.staging import StagedBlob, Staging
from tensorloft_server.contents.tables import contents
from tensorloft_server.contents.trust import Trust
from tensorloft_server.runs.trials import attempts, registry
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees import manifests, retention, versions
from tensorloft_server.trees.checkpoints import Checkpoints, Committed
from tensorloft_server.trees.outlines import Outlines
from tensorloft_server.trees.rank_watches import RankWatches
from tensorloft_server.trees.ranks import Rank, RankedSaves
from tensorloft_server.trees.versions import NewVersion, StoredVersion


class Saves:
    """The steps of a save, for one process or for several ranks."""

    def __init__(
        self, runtime: Runtime, checkpoints: Checkpoints, byte_store: Contents, outlines: Outlines
    ) -> None:
        leases, packs = byte_store.leases, byte_store.packs
        self._catalog = runtime.catalog
        self._values = byte_store.values
        self._checkpoints = checkpoints
        self._leases = leases
        self._packs = packs
        self.patching = Patching(runtime, packs, byte_store.patches)
        self.staging = Staging(runtime, leases, packs)
        self.rank_watches = RankWatches(runtime.catalog, leases)
        self._trust = Trust(runtime, leases)
        self._ranked = RankedSaves(runtime.catalog, checkpoints, byte_store, self._trust, outlines)
        self._outlines = outlines
        self.on_checkpoint: Callable[[StoredVersion, Callable[[], bytes]], None] = lambda *_: None
        """Set by `Findings`. It is given each new checkpoint, and a reader of its manifest."""

    def lease_of(self, caller: Caller, upload_id: str) -> Lease:
        return Lease(upload_id, caller.require(Role.EDITOR))

    def staged_blob(self, caller: Caller, ticket: str) -> StagedBlob:
        """Return the blob that the caller has begun."""
        caller.require(Role.EDITOR)
        try:
            blob = self.staging.blob_of(ticket)
        except Unauthenticated as error:  # The caller's own token is good.
            raise Conflict(str(error)) from None
        caller.require(Role.EDITOR, blob.workspace_id)
        if blob.username != caller.username:
            raise NotFound("this blob belongs to another user's upload; begin a new blob")
        return blob

    def describe(self, caller: Caller, new: NewVersion, attempt_key: str = "") -> NewVersion:
        """Check that the caller may save `new`, and return it with its user and attempt."""
        caller.require(Role.EDITOR, new.workspace_id)
        if new.retention:
            retention.check(new.retention)
        if new.inputs and new.step is not None:
            with self._catalog.read() as connection:
                if new.trial_id or registry.trial_of_tree(connection, new.workspace_id, new.name):
                    raise InvalidInput(
                        f"{new.name!r} holds a trial's checkpoints, and the trial would resume "
                        "from what is published there; publish under another name"
                    )
        attempt_id = None
        if new.trial_id is not None:
            with self._catalog.read() as connection:
                trial = registry.trial_by_id(connection, caller, new.trial_id)
                if trial.workspace_id != new.workspace_id:
                    raise NotFound(f"trial {trial.id} is not in this workspace")
                if attempt_key:
                    attempt_id = attempts.require(connection, caller, trial.id, attempt_key).id
        elif attempt_key or new.retention:
            raise InvalidInput("an attempt or a retention rule needs a trial; set `trial_id`")
        return replace(new, created_by=caller.username, attempt_id=attempt_id)

    def plan(
        self, caller: Caller, upload_id: str, digests: Sequence[bytes]
    ) -> tuple[str, list[int]]:
        """Return the upload's id, and the positions of the digests that it must send."""
        workspace_id = caller.require(Role.EDITOR)
        query = sa.select(contents.c.id).where(~contents.c.damaged)
        lease = Lease(upload_id, workspace_id)
        if upload_id and digests:  # With nothing to pin, it need not wait for a busy disk.
            with self._catalog.read() as connection:
                found = select_by_digest(connection, query, workspace_id, digests)
                if next(found, None) is None and not self._leases.is_due(connection, lease):
                    return upload_id, list(range(len(digests)))
        with self._leases.transaction() as connection:
            if upload_id:
                self._leases.renew(connection, lease)
            else:
                lease = self._leases.begin(connection, workspace_id)
            stored = self._values.sound(
                connection, locate(connection, workspace_id, digests).values()
            )
            self._leases.pin(connection, lease, {each.blob_id for each in stored})
        present = {each.digest for each in stored}
        return lease.id, [n for n, digest in enumerate(digests) if digest not in present]

    def upload(
        self,
        caller: Caller,
        upload_id: str,
        digests: Sequence[bytes],
        sizes: Sequence[int],
        chunks: Iterable[View],
    ) -> None:
        """Store the pieces whose bytes `chunks` has back to back, all or none."""
        receive(self._packs, self.lease_of(caller, upload_id), digests, sizes, chunks)

    def commit(
        self,
        upload_id: str,
        request_id: str,
        new: NewVersion,
        manifest: bytes | bytearray,
        *,
        unless_stored: bool = False,
    ) -> Committed:
        checked = manifests.check_sent(manifest)
        key = _request_key(new.workspace_id, request_id or secrets.token_hex())
        fingerprint = new.fingerprint(checked.digest)
        lease = Lease(upload_id, new.workspace_id)

        def transact() -> Committed:
            with self._leases.transaction() as connection:
                placed = self._checkpoints.place(connection, new)
                sent_bytes = self._leases.end(connection, lease)
                made = versions.made_by(connection, key, fingerprint)
                if unless_stored:
                    made = made or versions.with_manifest(connection, placed, checked)
                if made:
                    return Committed(made)
                digests = list(checked.piece_sizes)
                self._trust.require(connection, new.workspace_id, digests, [new.created_by])
                return self._checkpoints.add(
                    connection,
                    placed,
                    checked,
                    request_key=key,
                    fingerprints=fingerprint,
                    sent_bytes=sent_bytes,
                )

        # Under a lease of their own, since a commit needs no upload.
        with self._values.holding(new.workspace_id, checked.values):
            committed = self._trust.publish(transact, lease)
        self._after_commit(committed.version, lambda: checked.data)
        return committed

    def made_by(self, workspace_id: int, request_id: str) -> StoredVersion | None:
        with self._catalog.read() as connection:
            return versions.made_by(connection, _request_key(workspace_id, request_id), None)

    def commit_rank(
        self, upload_id: str, new: NewVersion, rank: Rank, manifest: bytes | bytearray
    ) -> tuple[Committed | None, bytes]:
        lease = Lease(upload_id, new.workspace_id)
        committed, receipt = self._ranked.commit(lease, new, rank, manifest)
        if committed:
            self._after_commit(committed.version, partial(self._outlines.stored, committed.version))
        return committed, receipt

    def poll_ranks(
        self, upload_id: str, new: NewVersion, rank: Rank, receipt: bytes
    ) -> tuple[StoredVersion | None, list[int]]:
        return self._ranked.poll(Lease(upload_id, new.workspace_id), new, rank, receipt)

    def report_rank(self, new: NewVersion, rank: Rank, reason: str, message: str) -> None:
        self._ranked.report(new, rank, reason, message)

    def abort(self, caller: Caller, upload_id: str) -> None:
        lease = self.lease_of(caller, upload_id)
        with self._leases.transaction() as connection:
            self._leases.end(connection, lease)

    def _after_commit(self, version: StoredVersion, manifest_row: Callable[[], bytes]) -> None:
        self._packs.room.written(version.workspace_id)
        # A retry may find a version that retention has deleted, which has no digest any more.
        if version.trial_id and version.step is not None and version.manifest_digest:
            self.on_checkpoint(version, manifest_row)


def _request_key(workspace_id: int, request_id: str) -> bytes:
    return versions.key_of("save", workspace_id, request_id)
