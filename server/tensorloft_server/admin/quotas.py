"""Holding workspaces to their quotas, which count what is in use and the trash, but not garbage."""

import threading
import time
from bisect import bisect_left
from dataclasses import dataclass
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import QuotaExceeded
from tensorloft._core.units import human_bytes
from tensorloft_server.access.tables import workspaces
from tensorloft_server.admin.holdings import Holdings, blob_bytes, total, trash_bytes
from tensorloft_server.admin.refusals import Refusals
from tensorloft_server.admin.trash import deletion_times
from tensorloft_server.contents.tables import leases
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.schema import now_us
from tensorloft_server.trees.tables import versions

_RECOUNT_S: Final = 30


@dataclass
class _Count:
    """What a workspace held when it was last counted, and what has been admitted since."""

    counted_at: float
    catalog_bytes: int
    admitted_bytes: int
    content_bytes: int | None = None
    """With the uploads under way. None if the size of its blobs settled the matter."""
    last_version_id: int = 0
    trash_bytes: int | None = None
    """What the trash adds to `most_bytes`, if that has been counted."""

    def settle(self, connection: sa.Connection, workspace_id: int, in_use_bytes: int) -> int:
        """Note an exact count of the contents in use, and return it with the uploads under way."""
        under_way = sa.select(leases.c.sent_bytes).filter_by(workspace_id=workspace_id)
        sent_bytes = total(connection, under_way.where(leases.c.expires_us > now_us()))
        self.last_version_id = connection.scalar(sa.select(sa.func.max(versions.c.id))) or 0
        self.content_bytes = in_use_bytes + sent_bytes
        return self.content_bytes

    def most_bytes(self, connection: sa.Connection, workspace_id: int) -> int:
        """Return an upper bound of what the workspace uses now."""
        in_blobs = blob_bytes(connection, workspace_id).total()
        if self.content_bytes is not None:  # A new version may take its bytes from the trash.
            newer = Holdings(workspace_id).versions.where(versions.c.id > self.last_version_id)
            added_bytes = total(connection, newer.with_only_columns(versions.c.size_bytes))
            in_blobs = min(in_blobs, self.content_bytes + added_bytes)
        return in_blobs + self.catalog_bytes + self.admitted_bytes


class Quotas:
    """Refuses a write if what is in use would pass the quota, and says what trash must make way.

    An exact count reads every reference to a content, so it is made only when a quick upper bound
    does not settle the matter.
    """

    def __init__(self, catalog: Catalog, refusals: Refusals) -> None:
        self._refusals = refusals
        self._catalog = catalog
        self._counts: dict[int, _Count] = {}
        self._lock = threading.Lock()

    def admit(self, workspace_id: int, size_bytes: int) -> None:
        """Raise `QuotaExceeded` if so much more, beside the uploads under way, is too much."""
        with self._catalog.read() as connection:
            self._check(connection, workspace_id, size_bytes)

    def check(self, connection: sa.Connection, workspace_id: int, *, recount: bool = False) -> None:
        """Raise `QuotaExceeded` if this transaction leaves the workspace past its quota.

        Give `recount` if it adds rows that `admit` was not told of.
        """
        if recount:
            self._counts.pop(workspace_id, None)
        self._check(connection, workspace_id, None)

    def trash_to_empty(self, workspace_id: int) -> int | None:
        """Return the time up to which the trash must be emptied for the rest to fit, if any.

        A workspace that would be past its quota even with no trash keeps its trash.
        """
        with self._catalog.read() as connection:
            query = sa.select(workspaces.c.quota_bytes).filter_by(id=workspace_id)
            if (quota_bytes := connection.scalar(query)) is None:
                return None
            known = self._recent(workspace_id)
            if known and known.trash_bytes is not None:
                most_bytes = known.most_bytes(connection, workspace_id) + known.trash_bytes
                if most_bytes <= quota_bytes:
                    return None
            if not (times := deletion_times(connection, workspace_id)):
                return None
            held, deleted = Holdings(workspace_id), Holdings(workspace_id, deleted_after_us=0)
            count = _Count(time.monotonic(), held.catalog_bytes(connection).total(), 0)
            count.trash_bytes = deleted.catalog_bytes(connection).total()
            if count.most_bytes(connection, workspace_id) + count.trash_bytes <= quota_bytes:
                self._counts[workspace_id] = count
                return None
            in_contents = held.content_bytes(connection, held.content_ids()).total()
            count.settle(connection, workspace_id, in_contents)
            count.trash_bytes = _all_trash_bytes(connection, workspace_id)
            self._counts[workspace_id] = count
            spare_bytes = quota_bytes - count.catalog_bytes - in_contents
            if not 0 <= spare_bytes < count.trash_bytes:
                return None

            def is_enough(until_us: int) -> bool:
                return bool(_all_trash_bytes(connection, workspace_id, until_us) <= spare_bytes)

            end = 1  # Usually the oldest entry is enough, so the search begins there.
            while end < len(times) and not is_enough(times[end - 1]):
                end *= 2
            return times[
                bisect_left(times, True, end // 2, min(end, len(times)) - 1, key=is_enough)
            ]

    def _recent(self, workspace_id: int) -> _Count | None:
        known = self._counts.get(workspace_id)
        return known if known and time.monotonic() - known.counted_at < _RECOUNT_S else None

    def _check(self, connection: sa.Connection, workspace_id: int, more_bytes: int | None) -> None:
        query = sa.select(workspaces.c.name, workspaces.c.quota_bytes).filter_by(id=workspace_id)
        name, quota_bytes = connection.execute(query).one()
        if quota_bytes is None:
            return
        with self._lock:
            if known := self._recent(workspace_id):
                known.admitted_bytes += more_bytes or 0
        if known and known.most_bytes(connection, workspace_id) <= quota_bytes:
            return
        held = Holdings(workspace_id)
        count = _Count(time.monotonic(), held.catalog_bytes(connection).total(), more_bytes or 0)
        needed_bytes = count.catalog_bytes + count.admitted_bytes
        with self._lock:
            self._counts[workspace_id] = count
        if count.most_bytes(connection, workspace_id) <= quota_bytes:
            return
        in_contents = held.content_bytes(connection, held.content_ids()).total()
        if more_bytes is not None:  # Otherwise the count has rows that are not committed.
            in_contents = count.settle(connection, workspace_id, in_contents)
        needed_bytes += in_contents
        if needed_bytes > quota_bytes:
            self._refusals.note(workspace_id, "quota")
            raise QuotaExceeded(
                f"workspace {name!r} has a quota of {human_bytes(quota_bytes)}, and this request "
                f"would bring its usage to at least {human_bytes(needed_bytes)}; delete versions "
                "or trials (`tensorloft usage --by tree` shows the largest), or ask a server admin "
                "to raise the quota"
            )


def _all_trash_bytes(connection: sa.Connection, workspace_id: int, after_us: int = 0) -> int:
    return sum(each.total() for each in trash_bytes(connection, workspace_id, after_us))
