"""Temporary plain copies of encoded contents, for clients that cannot decode.

A copy is a blob with no contents, so every lane can read it. A lease keeps it for as long as it is
planned for, and then it is garbage.
"""

import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tensorloft._core.errors import Conflict, StorageFull
from tensorloft_server.contents import pieces
from tensorloft_server.contents.leases import Lease, Leases
from tensorloft_server.contents.packs import BLOB_FOLDER
from tensorloft_server.contents.pieces import Content, Unreadable
from tensorloft_server.contents.rewriting import Rewriter
from tensorloft_server.runtime.context import Runtime

_REMEMBERED_S: Final = 900


class PlainCopies:
    """Decodes contents into blobs, and remembers those that may still be there."""

    def __init__(self, runtime: Runtime, leases: Leases, rewriter: Rewriter) -> None:
        self._blobs = runtime.blobs
        self._leases = leases
        self._rewriter = rewriter
        self._lock = threading.Lock()  # The ranks of a job ask together, and share one copy.
        self._made: list[tuple[Lease, dict[int, Content]]] = []

    def of(self, workspace_id: int, found: Sequence[Content]) -> list[Content]:
        """Return the contents, with a plain copy in place of each that is encoded.

        One that is damaged, or for which there is no room, is put in a blob that does not exist,
        under a new name each time. A client then reads that tensor through the server, and as the
        plan has changed, does not blame its lane.
        """
        wanted = {each.id: each for each in found if each.encoding}
        if not wanted:
            return list(found)
        copies: dict[int, Content] = {}
        with self._lock, suppress(StorageFull):
            copies |= self._renew(wanted)
            if missing := [each for each in wanted.values() if each.id not in copies]:
                copies |= self._decode(workspace_id, missing)
        nowhere = f"{BLOB_FOLDER}/none/{secrets.token_hex(16)}"
        for each in wanted.values():
            copies.setdefault(
                each.id, each._replace(blob_key=nowhere, blob_offset=0, encoding=None)
            )
        return [copies[each.id] if each.encoding else each for each in found]

    def _renew(self, wanted: dict[int, Content]) -> dict[int, Content]:
        oldest = time.monotonic() - _REMEMBERED_S
        self._made = [entry for entry in self._made if entry[0].renewed_at > oldest]
        copies: dict[int, Content] = {}
        for lease, made in list(self._made):
            if not made.keys().isdisjoint(wanted):
                try:
                    with self._leases.transaction() as connection:
                        self._leases.renew(connection, lease)
                    copies |= made
                except Conflict:
                    self._made.remove((lease, made))
        return copies

    def _decode(self, workspace_id: int, found: Sequence[Content]) -> dict[int, Content]:
        made = {}
        # Twice the room, since a read must not take the last of it from saves.
        room_bytes = 2 * sum(each.size_bytes for each in found)
        with self._leases.held(workspace_id) as writing:
            with self._rewriter.writing(writing, room_bytes) as copies:
                for each in found:
                    with suppress(Unreadable):
                        copy = copies.add(each, pieces.read_whole(self._blobs, each))
                        made[each.id] = copy._replace(encoding=None)
            with self._leases.transaction() as connection:
                lease = self._leases.begin(connection, workspace_id)
                self._leases.pin(connection, lease, {each.blob_id for each in made.values()})
        self._made.append((lease, made))
        return made
