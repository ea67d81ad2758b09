"""Trials that were stored without attempts get their trees, and no version moves."""

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tensorloft_server.storage.store import migrate, open_catalog

TRIALS = {1: "pushed", 2: "renamed", 3: "before", 4: "a@b"}
TREES = {1: "sweep/pushed", 2: "sweep/before"}
# The tree, step and trial of each.
VERSIONS = {1: (1, 10, None), 2: (1, None, None), 3: (2, 5, 2)}


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_pushed_versions_are_adopted_and_a_renamed_trial_keeps_its_tree(
    database, request, tmp_path
):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    catalog = open_catalog(tmp_path, url)
    with catalog.schema_change() as connection:

        def insert(table, **row):
            connection.execute(sa.table(table, *map(sa.column, row)).insert().values(row))

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "tensorloft_migrations:.")
        command.upgrade(config, "0006")
        insert("workspaces", id=1, name="w", folded_name="w", created_us=0)
        insert("experiments", id=1, workspace_id=1, name="sweep", created_us=0)
        for number, name in TRIALS.items():
            insert("trials", id=number, experiment_id=1, name=name, created_us=9, updated_us=9)
        for number, name in TREES.items():
            insert("trees", id=number, workspace_id=1, name=name, last_number=3)
        for number, (tree_id, step, trial_id) in VERSIONS.items():
            insert(
                "versions",
                **dict.fromkeys(["id", "number", "size_bytes", "sent_bytes", "leaf_count"], number),
                **dict.fromkeys(["manifest_digest", "request_key", "fingerprints"], b"%d" % number),
                tree_id=tree_id,
                step=step,
                trial_id=trial_id,
                metadata_json="",
                created_us=1,
            )
        migrate(connection)
        names = connection.scalars(sa.text("SELECT tree_name FROM trials ORDER BY id")).all()
        query = "SELECT tree_id, trial_id, retention_exempt FROM versions ORDER BY id"
        versions = connection.execute(sa.text(query)).all()
    catalog.close()
    assert names == ["sweep/pushed", "sweep/before", "sweep/before~3", "sweep/a%40b"]
    assert versions == [(1, 1, True), (1, None, True), (2, 2, False)]
