"""Stored data opens. The archives are never written again: a release can only add one."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from tensorloft._values.blocks import block_offsets
from tensorloft._values.codecs.wire import Method
from tensorloft_server.storage.schema import metadata
from tests.promises import contents, freezing
from tests.promises.thawing import ARCHIVES, transplant, unpack
from tests.support.backends import arguments_for
from tests.support.server import SERVER_FORKS

# Work that is under way, and what lasts minutes.
PASSING = {"leases", "pins", "rank_parts", "expired_saves", "fork_copies"}
PASSING |= {"login_codes", "login_failures", "pending_logins"}
PASSING |= {"webhook_deliveries", "webhook_stalls", "webhook_watches"}


def test_the_present_schema_is_frozen_with_rows_in_every_table(tmp_path):
    import tensorloft_server.domains  # noqa: F401  (Declares every table.)

    assert freezing.present_archive() in ARCHIVES, "run `make release`"
    unpack(freezing.present_archive(), tmp_path)
    with closing(sqlite3.connect(tmp_path / "data/catalog.sqlite")) as database:
        counts = {
            t: database.execute(f"SELECT count(*) FROM {t}").fetchone() for t in metadata.tables
        }
    assert {table for table, count in counts.items() if count == (0,)} <= PASSING


def test_the_present_schema_is_frozen_with_every_encoding(tmp_path):
    unpack(freezing.present_archive(), tmp_path)
    query = """SELECT key, blob_offset, block_sizes FROM encodings
        JOIN contents ON contents.id = content_id JOIN blobs ON blobs.id = contents.blob_id"""
    with closing(sqlite3.connect(tmp_path / "data/catalog.sqlite")) as database:
        rows = database.execute(query).fetchall()
    methods = {
        (tmp_path / "data/blobs" / key).read_bytes()[offset + at]
        for key, offset, sizes in rows
        for at in block_offsets(sizes)[:-1]
    }
    assert methods == set(Method)


@pytest.mark.parametrize(
    ("source", "backends"),
    [
        ("data", "sqlite+folder"),
        ("backup", "sqlite+folder"),
        ("data", "postgres+s3"),
        pytest.param("backup", "postgres+s3", marks=pytest.mark.soak),
    ],
)
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_released_store_opens_whole_and_takes_more(
    start_server, tmp_path, archive, source, backends, request
):
    frozen, data = unpack(archive, tmp_path), tmp_path / "data"
    arguments = arguments_for(backends, request)
    if source == "backup":
        data = tmp_path / "restored"
        restore = "restore", tmp_path / "backup", "--data", data, *arguments
        done = SERVER_FORKS.run("-m", "tensorloft", *restore)
        assert done.returncode == 0, done.stderr
    else:
        transplant(data, arguments)
    server = start_server(*arguments, data=data)
    assert contents.observe(server, frozen["token"], tmp_path) == frozen["seen"]
    contents.check_trash(server, frozen["token"])
    contents.check_findings(server, frozen["token"])

    with server.connect() as admin:
        token = admin.access.login("ada", contents.PASSWORD)
        assert admin.fsck(deep=True, trash=True) == []
        admin.gc(empty_trash=True)
    with server.connect(token=token, workspace="team") as loft:
        version = loft.save("values", contents.every_kind_of_value())
        assert (version.number, version.sent_bytes) == (3, 0)
        assert loft.diff("values@1", version) == {}
        assert loft.diff("sharded@1", "sharded@2")[("w",)].max_abs == 1
        assert loft.load("values@1", "callback", trust_callbacks=True)(2) == -2
        with loft.trial("logged", "a") as trial:
            trial.log({"loss": 0.25}, step=1)
        losses = loft.scalars("logged", "a", "loss").values
        assert np.array_equal(losses, [1 / 3, 0.25, np.nan, np.inf], equal_nan=True)
    assert "Traceback" not in server.log()
