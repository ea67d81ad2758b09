"""What `add_embedding` wrote for a trial. Like its images, these are in the byte store."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

import sqlalchemy as sa

from tensorloft._core.errors import CorruptData, InvalidInput, NotFound, TensorloftError
from tensorloft._core.limits import KEY_BYTES, MIB
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.pieces import Unreadable
from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.series import appending
from tensorloft_server.runs.series.columns import checksum
from tensorloft_server.runs.series.items import ItemStore
from tensorloft_server.runs.trials.registry import trial_by_id
from tensorloft_server.storage.catalog import AnyRow, Catalog, batches
from tensorloft_server.storage.paging import page_by_id
from tensorloft_server.storage.schema import BigId, Text, metadata, now_us

embeddings: Final = sa.Table(
    "embeddings",
    metadata,
    sa.Column("id", BigId, primary_key=True),
    sa.Column(
        "trial_id",
        sa.Integer,
        sa.ForeignKey("trials.id", ondelete="CASCADE"),
        nullable=False,
        index=True,
    ),
    sa.Column("name", Text, nullable=False),
    sa.Column("fingerprint", sa.LargeBinary, nullable=False),
    *(
        sa.Column(name, sa.BigInteger, nullable=False)
        for name in ("row_count", "column_count", "image_width", "image_height", "written_us")
    ),
    # The size of each of its files, and NULL until all have arrived.
    sa.Column("sizes_json", Text),
    sqlite_autoincrement=True,
)

embedding_parts: Final = sa.Table(
    "embedding_parts",
    metadata,
    sa.Column(
        "embedding_id", BigId, sa.ForeignKey("embeddings.id", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("file", Text, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("checksum", sa.BigInteger, nullable=False),
    sa.Column("data", sa.LargeBinary, nullable=False),
    # Where it lies, unless an older release put it in `data`.
    sa.Column("content_id", BigId, sa.ForeignKey("contents.id"), index=True),
)

TENSOR: Final = "tensor"
_WHOLE: Final = sa.select(embeddings).where(embeddings.c.sizes_json.is_not(None))
_IS_DAMAGED: Final = (
    sa.select(contents.c.id)
    .join_from(contents, embedding_parts)
    .where(embedding_parts.c.embedding_id == embeddings.c.id, contents.c.damaged)
    .exists()
)
_FINGERPRINT_BYTES: Final = 64
_MOST_BYTES: Final = 1024 * MIB
_PACK_BYTES: Final = 16 * MIB
_PACK_PARTS: Final = 1000
_ABANDONED_AFTER_US: Final = 3_600_000_000


@dataclass(frozen=True)
class Embedding:
    """A matrix of float32 with its labels, sprite and bookmarks, each of which is a file."""

    trial_id: int
    name: str
    fingerprint: bytes
    row_count: int
    column_count: int
    image_width: int
    image_height: int
    id: int = 0
    sizes: Mapping[str, int] = field(default_factory=dict)
    """In bytes, by file."""


class Embeddings:
    """Stores, lists and reads trials' embeddings."""

    def __init__(self, catalog: Catalog, store: ItemStore) -> None:
        self._catalog = catalog
        self._store = store

    def page(
        self, caller: Caller, trial_id: int, page_size: int, page_token: str
    ) -> tuple[list[Embedding], str]:
        """List a trial's embeddings, less those known to be damaged, which a sync then repairs."""
        with self._catalog.read() as connection:
            query = _WHOLE.filter_by(trial_id=trial_by_id(connection, caller, trial_id).id)
            query = query.where(~_IS_DAMAGED)
            rows, token = page_by_id(connection, query, embeddings.c.id, page_size, page_token)
        return [_decode(row) for row in rows], token

    def of_trials(self, trial_ids: Sequence[int]) -> list[Embedding]:
        """Return the trials' embeddings, to anyone."""
        with self._catalog.read() as connection:
            return [
                _decode(row)
                for batch in batches(trial_ids)
                for row in connection.execute(_WHOLE.where(embeddings.c.trial_id.in_(batch)))
            ]

    def put(self, caller: Caller, new: Embedding, parts: Iterable[tuple[str, bytes]]) -> None:
        """Store an embedding in place of its namesake. Each part continues the file it names."""
        with self._catalog.read() as connection:
            trial = trial_by_id(connection, caller, new.trial_id, Role.EDITOR)
        _check(new)
        row = {name: value for name, value in vars(new).items() if name not in ("id", "sizes")}
        with self._catalog.write() as connection:
            appending.lock_trial(connection, new.trial_id)
            insert = embeddings.insert().returning(embeddings.c.id)
            new_id = connection.execute(insert, {**row, "written_us": now_us()}).scalar_one()
        this = embeddings.c.id == new_id
        try:
            sizes = self._store_parts(trial.workspace_id, new, new_id, parts)
            with self._catalog.write() as connection:
                appending.lock_trial(connection, new.trial_id)
                _update(connection, new, new_id, sizes_json=json.dumps(sizes))
                replaced = sa.and_(
                    embeddings.c.name == new.name, embeddings.c.sizes_json.is_not(None)
                )
                abandoned = sa.and_(
                    embeddings.c.written_us < now_us() - _ABANDONED_AFTER_US,
                    embeddings.c.sizes_json.is_(None),
                )
                others = embeddings.c.trial_id == new.trial_id, ~this, replaced | abandoned
                connection.execute(embeddings.delete().where(*others))
        except BaseException:
            with suppress(TensorloftError), self._catalog.write() as connection:
                connection.execute(
                    embeddings.delete().where(this, embeddings.c.sizes_json.is_(None))
                )
            raise

    def read(self, embedding: Embedding, file: str) -> Iterator[bytes]:
        """Yield one of its files, verified, a part at a time."""
        query = sa.select(embedding_parts).filter_by(embedding_id=embedding.id, file=file)
        start = 0
        while start < embedding.sizes[file]:
            with self._catalog.read() as connection:
                part = connection.execute(query.filter_by(start=start)).first()
            if part is None:
                raise NotFound(
                    f"the embedding {embedding.name!r} has been replaced or deleted; reload the "
                    "board"
                )
            if part.content_id is None and checksum(part.data) != part.checksum:
                raise _damaged(embedding)
            try:
                for data in (
                    self._store.stream_content(part.content_id) if part.content_id else [part.data]
                ):
                    start += len(data)
                    yield data
            except Unreadable:
                raise _damaged(embedding) from None

    def _store_parts(
        self, workspace_id: int, new: Embedding, new_id: int, parts: Iterable[tuple[str, bytes]]
    ) -> Mapping[str, int]:
        """Each pack has a transaction of its own, so that a slow sender holds nobody up."""
        sizes: Counter[str] = Counter()
        waiting: dict[tuple[str, int], bytes] = {}

        def store_waiting() -> None:
            with self._store.referring_to(workspace_id, [*waiting.values()]) as (
                connection,
                stored,
            ):
                _update(connection, new, new_id, written_us=now_us())
                rows = [
                    {"embedding_id": new_id, "file": file, "start": start}
                    | appending.item_columns(item)
                    for (file, start), item in zip(waiting, stored, strict=True)
                ]
                connection.execute(embedding_parts.insert(), rows)
            waiting.clear()

        for file, data in parts:
            if not data:
                continue
            if len(waiting) == _PACK_PARTS or sum(map(len, waiting.values())) >= _PACK_BYTES:
                store_waiting()
            waiting[file, sizes[file]] = data
            sizes[file] += len(data)
            if sizes.total() > _MOST_BYTES:
                raise InvalidInput(
                    f"the embedding {new.name!r} is larger than 1 GiB; log fewer rows"
                )
        if sizes[TENSOR] != (needed := 4 * new.row_count * new.column_count):
            raise InvalidInput(
                f"{sizes[TENSOR]:,} bytes of the matrix {new.name!r} arrived, but its shape needs "
                f"{needed:,} bytes; nothing was stored, so send the embedding again"
            )
        store_waiting()
        return sizes


def _damaged(embedding: Embedding) -> CorruptData:
    return CorruptData(
        f"the embedding {embedding.name!r} of trial {embedding.trial_id} is damaged; sync its "
        "folder again, or restore a backup"
    )


def _check(new: Embedding) -> None:
    KEY_BYTES.check(len(new.name.encode()), "the embedding's name")
    if not new.name or "\0" in new.name:
        raise InvalidInput("an embedding needs a name that is not empty and has no NUL character")
    if not (new.row_count and new.column_count):
        raise InvalidInput(f"the embedding {new.name!r} needs at least one row and one column")
    if len(new.fingerprint) > _FINGERPRINT_BYTES:
        raise InvalidInput(f"an embedding's fingerprint must be at most {_FINGERPRINT_BYTES} bytes")


def _update(connection: sa.Connection, new: Embedding, new_id: int, **values: object) -> None:
    if not connection.execute(embeddings.update().filter_by(id=new_id), values).rowcount:
        raise NotFound(
            f"trial {new.trial_id} was deleted; open the trial again to start from scratch"
        )


def _decode(row: AnyRow) -> Embedding:
    fields = row._asdict()
    del fields["written_us"]
    return Embedding(sizes=json.loads(fields.pop("sizes_json")), **fields)
