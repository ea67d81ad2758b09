"""Mending a running server's damaged pieces from a backup on this machine."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import groupby
from pathlib import Path

from tensorloft._api.admin import Repaired, fsck
from tensorloft._api.backup_pieces import BackupPieces, Copy
from tensorloft._api.session import Session
from tensorloft._core.backup_folder import BackupFolder
from tensorloft._core.batches import size_batches
from tensorloft._core.progress import Progress
from tensorloft._transport.streams import send_stream
from tensorloft._values.blocks import DIGESTS_PER_CALL, PACK_BYTES
from tensorloft.proto.v1 import admin_pb2 as pb

_Found = tuple[pb.DamagedPiece, Copy]


def repair(
    session: Session, folder: str | os.PathLike[str], trash: bool, progress: Progress | None
) -> Repaired:
    backup = BackupFolder.complete(Path(folder).expanduser())
    with ExitStack() as stack:
        sources = [
            stack.enter_context(closing(BackupPieces(each)))
            for each in (backup, backup.last_sound)
            if each
        ]
        damage = fsck(session, deep=True, trash=trash, progress=progress)
        sent: list[int] = []
        # Mending a base mends the patches that rest on it, which the next check notices.
        for bases_only in True, False:
            if found := _find(session, sources, bases_only):
                _send(session, found)
                sent += [piece.size_bytes for piece, _ in found]
                fsck(session)
    if sent:
        damage = fsck(session, deep=True, trash=trash, progress=progress)
    return Repaired(piece_count=len(sent), size_bytes=sum(sent), damage=damage)


def _find(session: Session, sources: Sequence[BackupPieces], bases_only: bool) -> list[_Found]:
    request = pb.ListDamagedPiecesRequest()
    responses = session.connection.whole(session.admin.ListDamagedPieces, request)
    found = []
    for piece in (each for response in responses for each in response.pieces):
        if not (bases_only and piece.has_damaged_base):
            copies = (source.sound_copy(piece.digest) for source in sources)
            if copy := next(filter(None, copies), None):
                found.append((piece, copy))
    return found


def _send(session: Session, found: Sequence[_Found]) -> None:
    for workspace_id, group in groupby(found, lambda each: each[0].workspace_id):
        own = list(group)
        least_bytes = -(-PACK_BYTES // DIGESTS_PER_CALL)  # So that a batch is not too many.
        sizes = [max(piece.size_bytes, least_bytes) for piece, _ in own]
        for batch in size_batches(own, sizes, PACK_BYTES):
            _send_batch(session, workspace_id, batch)


def _send_batch(session: Session, workspace_id: int, batch: Sequence[_Found]) -> None:
    header = pb.RepairHeader(
        workspace_id=workspace_id,
        digests=b"".join(piece.digest for piece, _ in batch),
        sizes_bytes=[piece.size_bytes for piece, _ in batch],
    )
    send_stream(
        session.connection,
        "AdminService/RepairPieces",
        pb.RepairPiecesRequest(header=header),
        lambda: (block for _, copy in batch for block in copy.blocks()),
    )
