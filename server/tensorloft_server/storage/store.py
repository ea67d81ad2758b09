"""Opening a store: one catalog and one blob store that belong together."""

import json
import re
import secrets
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from tensorloft._core.errors import Conflict, CorruptData, InvalidInput
from tensorloft._core.text import trimmed
from tensorloft_server.storage import schema
from tensorloft_server.storage.blobs import BlobStore, MissingBlob, UnreadableBlob
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.storage.folder import FolderBlobs

FORMAT_VERSION: Final = 3
MARKER_KEY: Final = "store.json"


@dataclass(frozen=True)
class Store:
    """A catalog and a blob store that belong together."""

    id: str
    secret: bytes = field(repr=False)
    catalog: Catalog
    blobs: BlobStore


def open_catalog(data: Path, database: str | None) -> Catalog:
    default = sa.URL.create("sqlite", database=str(data / "catalog.sqlite"))
    return Catalog(database or default.render_as_string())


def open_blobs(data: Path, blobs: str | None, public_endpoint: str | None = None) -> BlobStore:
    location = re.sub("(?i)^file://", "", trimmed(blobs))
    if location.lower().startswith("s3://"):
        from tensorloft_server.storage.s3 import S3Blobs

        return S3Blobs(location, public_endpoint)
    if "://" in location:
        raise InvalidInput(
            f"cannot store blobs at {location!r}; pass s3://BUCKET/PREFIX or a folder"
        )
    return FolderBlobs(Path(location).expanduser() if location else data / "blobs")


def open_store(catalog: Catalog, blobs: BlobStore) -> Store:
    """Migrate the catalog, pair it with the blobs if both are new, and mark both with the format.

    Raises `Conflict`, having changed nothing, if either is from a newer release or belongs to
    another store. An empty database would otherwise make every blob look like garbage.
    """
    with catalog.schema_change() as connection:
        marked_id, marked_format = _read_marker(blobs) or (None, 0)
        migrate(connection)
        row = connection.execute(sa.select(schema.store)).first()
        if row:
            _check_format(row.format_version, "database")
        if marked_id != (row.id if row else None) and (marked_id or (row and row.paired)):
            raise Conflict(
                f"the database ({f'of store {row.id}' if row else 'empty'}) and the blobs "
                f"({f'of store {marked_id}' if marked_id else 'empty'}) do not belong together; "
                "point --database and --blobs at the same store"
            )
        store_id, secret = (
            (row.id, row.secret) if row else (uuid.uuid4().hex, secrets.token_bytes(32))
        )
        if not row:
            connection.execute(
                schema.store.insert().values(
                    id=store_id, format_version=FORMAT_VERSION, secret=secret, paired=False
                )
            )
        elif row.format_version < FORMAT_VERSION:
            connection.execute(schema.store.update().values(format_version=FORMAT_VERSION))
    if not (row and row.paired) or marked_format < FORMAT_VERSION:
        with catalog.schema_change() as connection:
            write_marker(blobs, store_id)
            connection.execute(schema.store.update().values(paired=True))
    return Store(store_id, secret, catalog, blobs)


def has_no_store(catalog: Catalog, blobs: BlobStore) -> bool:
    """Say whether neither belongs to a store yet."""
    with catalog.read() as connection:
        is_made = sa.inspect(connection).has_table(schema.store.name)
        if is_made and connection.execute(sa.select(schema.store.c.id)).first():
            return False
    return _read_marker(blobs) is None


def write_marker(blobs: BlobStore, store_id: str) -> None:
    with blobs.create(MARKER_KEY) as marker:
        marker.write(json.dumps({"id": store_id, "format_version": FORMAT_VERSION}).encode())


def migrate(connection: sa.Connection) -> None:
    config = Config()
    config.set_main_option("script_location", "tensorloft_migrations:.")
    config.attributes["connection"] = connection
    scripts = ScriptDirectory.from_config(config)
    current = MigrationContext.configure(connection).get_current_revision()
    if current == scripts.get_current_head():
        return
    if current and current not in {script.revision for script in scripts.walk_revisions()}:
        raise Conflict(
            f"the database has schema revision {current}, which this release does not know; "
            "upgrade Tensorloft, or point --database at a database that Tensorloft created"
        )
    tables = set() if current else set(sa.inspect(connection).get_table_names())
    if taken := sorted(tables & schema.metadata.tables.keys()):
        raise Conflict(
            f"the database has another program's table {taken[0]!r}; point --database at an empty "
            "database"
        )
    command.upgrade(config, "head")
    if connection.dialect.name == "sqlite":
        broken = connection.exec_driver_sql("PRAGMA foreign_key_check").first()
        if broken:
            raise CorruptData(
                f"the database migration would leave dangling rows in {broken[0]}, so the "
                "migration was rolled back"
            )


def _read_marker(blobs: BlobStore) -> tuple[str, int] | None:
    """Return the id and the format of the store that the blobs belong to, if any."""
    try:
        marker = json.loads(b"".join(blobs.read(MARKER_KEY, 0, 4096, 4096)))
        _check_format(marker["format_version"], "blob store")
        return str(marker["id"]), marker["format_version"]
    except UnreadableBlob:
        raise CorruptData(
            f"{MARKER_KEY} in the blob store cannot be read; restore that file"
        ) from None
    except MissingBlob:
        return None
    except (ValueError, KeyError, TypeError):
        raise CorruptData(f"{MARKER_KEY} in the blob store is damaged; restore that file") from None


def _check_format(version: int, part: str) -> None:
    if version > FORMAT_VERSION:
        raise Conflict(
            f"the {part} has storage format {version}, but this release reads only formats up to "
            f"{FORMAT_VERSION}; upgrade Tensorloft"
        )
