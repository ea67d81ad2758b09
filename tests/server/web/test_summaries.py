import sqlite3
from contextlib import closing

from tests.support.server import wait_for


def test_missing_summaries_are_built_before_any_page_asks(start_server, tmp_path):
    catalog = tmp_path / "catalog.sqlite"
    server = start_server("--database", f"sqlite:///{catalog}", "--blobs", tmp_path / "blobs")
    with server.connect() as loft:
        for loss in 1, 2:
            with loft.trial("sweep", str(loss)) as trial:
                trial.log({"loss": loss}, step=1)
    server.stop()
    with closing(sqlite3.connect(catalog, isolation_level=None)) as database:
        database.execute("UPDATE series SET shown_count = NULL, last = NULL")
        database.execute("UPDATE trials SET summaries_stale = 1")
        server.start()
        query = "SELECT last FROM series ORDER BY id"
        wait_for(lambda: database.execute(query).fetchall() == [(1,), (2,)], what="the summaries")
