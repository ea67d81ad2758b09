from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

import tensorloft_server.domains  # noqa: F401 (declares every table)
from tensorloft_server.storage.schema import metadata
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store


def test_the_models_equal_the_migrated_schema(tmp_path):
    store = open_store(open_catalog(tmp_path, None), open_blobs(tmp_path, None))
    with store.catalog.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
