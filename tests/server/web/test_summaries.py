import sqlite3
from contextlib import closing


def test_the_first_listing_builds_and_keeps_the_summaries_that_a_store_lacks(start_server):
    server = start_server()
    with server.connect() as loft:
        for loss in 1, 2:
            with loft.trial("sweep", str(loss)) as trial:
                trial.log({"loss": loss}, step=1)
    server.stop()
    with closing(sqlite3.connect(server.data / "catalog.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE series SET shown_count = NULL, last = NULL")
        database.execute("UPDATE trials SET summaries_stale = 1")
        with server.start().connect() as loft:
            assert [each.scalars["loss"].last for each in loft.summary("sweep")] == [1, 2]
        assert database.execute("SELECT last FROM series ORDER BY id").fetchall() == [(1,), (2,)]
