"""A frozen store, unpacked, and put on PostgreSQL and S3 as the release that wrote it had it."""

import json
import tarfile
from contextlib import closing

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext

from tensorloft_server.admin.copying import _last_id, _set_last_id
from tensorloft_server.storage.store import open_blobs, open_catalog
from tests.promises import freezing

ARCHIVES = sorted(freezing.FOLDER.glob("*.tar.xz"))


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="tar")
    return json.loads((folder / "seen.json").read_text())


def transplant(data, arguments):
    """Move the catalog and the blobs of a data folder to where these arguments of `serve` say.

    Nothing is migrated, unlike by `tensorloft move`, so the server that starts has that to do.
    """
    places = dict(zip(arguments[::2], arguments[1::2], strict=True))
    if url := places.get("--database"):
        with (
            closing(open_catalog(data, None)) as old,
            closing(open_catalog(data, url)) as new,
            old.read() as source,
            new.schema_change() as target,
        ):
            _copy_at_its_revision(source, target)
        (data / "catalog.sqlite").unlink()
    if url := places.get("--blobs"):
        folder, bucket = open_blobs(data, None), open_blobs(data, url)
        for key in [each.key for each in folder.list("")]:
            with bucket.create(key) as blob:
                blob.write(folder.local_path(key).read_bytes())
            folder.delete(key)


def _copy_at_its_revision(source, target):
    config = Config()
    config.set_main_option("script_location", "tensorloft_migrations:.")
    config.attributes["connection"] = target
    command.upgrade(config, MigrationContext.configure(source).get_current_revision())
    (schema := sa.MetaData()).reflect(target, only=lambda name, _: name != "alembic_version")
    for table in schema.sorted_tables:
        if rows := source.execute(sa.select(table)).mappings().all():
            target.execute(table.insert(), rows)
        if table.autoincrement_column is not None and (last := _last_id(source, table)):
            _set_last_id(target, table, last)
