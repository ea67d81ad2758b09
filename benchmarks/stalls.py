"""The slowest small write beside each long job, which shows how long the job holds the write lock.

A job's rows are copied straight into the catalog, since making them by calls would take minutes.
"""

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Final

import numpy as np
import sqlalchemy as sa

import tensorloft_server.domains  # noqa: F401  (Declares the tables that foreign keys name.)
from benchmarks.databases import databases
from benchmarks.harness import Bench, Bound, Row
from benchmarks.servers import Server
from tensorloft import Loft
from tensorloft.proto.v1 import runs_pb2
from tensorloft_server.contents.tables import contents
from tensorloft_server.runs.tables import trials
from tensorloft_server.storage import bulk
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees.tables import manifests, trees, version_contents, versions

MOST_S: Final = 1
TRIALS: Final = 5000
VERSIONS: Final = 600
PIECES: Final = 1000


def run(bench: Bench) -> Iterator[Row]:
    for database in databases(bench):
        with database.server(bench) as (server, url), server.connect() as loft:
            for row in itertools.chain(
                _of_trials(server, url, loft), _of_versions(server, url, loft)
            ):
                yield replace(row, work=row.work + database.suffix)


def beside(server: Server, work: str, job: Callable[[], object]) -> Bound:
    """Run `job`, and return the longest that another client's logging of one point took."""
    over = threading.Event()
    with server.connect() as other, ThreadPoolExecutor(1) as thread:
        runs = other._session.runs
        trial = runs.OpenTrial(runs_pb2.OpenTrialRequest(experiment="bystander", name=work)).trial

        def log(step: int) -> float:
            request = runs_pb2.LogRequest(trial_id=trial.id, writer_id="w", sequence=step)
            request.scalars.add(tag="loss", steps=[step], values=[1])
            started = time.perf_counter()
            runs.Log(request)
            return time.perf_counter() - started

        def slowest() -> float:
            steps = itertools.takewhile(lambda _: not over.wait(0.01), itertools.count(3))
            return max([log(2), *map(log, steps)])

        log(1)
        watching, started = thread.submit(slowest), time.perf_counter()
        try:
            job()
        finally:
            over.set()
        took = f"{time.perf_counter() - started:.1f} s"
        return Bound(
            f"The slowest small write beside {work} ({took})", watching.result(), MOST_S, "s", 0.2
        )


def fill_experiment(url: str, loft: Loft, name: str, trial_count: int) -> None:
    """Make an experiment whose trials have one checkpoint each. Only the first has a curve."""
    with loft.trial(name, "0") as first:
        first.log({"loss": 1}, step=1)
        first.save({"w": np.ones(4)}, step=1)
    with _writing(url) as connection:
        trial = _row(connection, trials, trials.c.id == first.id)
        version = _row(connection, versions, versions.c.trial_id == first.id)
        tree = _row(connection, trees, trees.c.id == version["tree_id"])
        names = [f"{name}/{number}" for number in range(1, trial_count)]
        own = [{"name": each.rpartition("/")[2], "tree_name": each} for each in names]
        trial_ids = _copies(connection, trials, trial, own)
        tree_ids = _copies(connection, trees, tree, [{"name": each} for each in names])
        places = [
            {"trial_id": trial_id, "tree_id": tree_id}
            for trial_id, tree_id in zip(trial_ids, tree_ids, strict=True)
        ]
        ids = _copy_version(connection, version, places)
        link = _row(connection, version_contents, version_contents.c.version_id == version["id"])
        connection.execute(version_contents.insert(), [link | {"version_id": e} for e in ids])


def fill_tree(url: str, loft: Loft, name: str, version_count: int, piece_count: int) -> None:
    """Make versions that share no piece and cannot be loaded, and after them a small real one."""
    leaves = list(np.random.default_rng().random((piece_count, 4)))
    loft.save(name, leaves)
    with _writing(url) as connection:
        tree = _row(connection, trees, trees.c.name == name)
        version = _row(connection, versions, versions.c.tree_id == tree["id"])
        connection.execute(
            trees.update().filter_by(id=tree["id"]).values(last_number=version_count)
        )
        numbers = [{"number": number} for number in range(2, version_count + 1)]
        ids = _copy_version(connection, version, numbers)
        used = sa.select(version_contents.c.content_id).filter_by(version_id=version["id"])
        piece = _row(connection, contents, contents.c.id.in_(used))
        free_ids = itertools.count(_last_id(connection, contents) + 1)
        for version_id in ids:
            own = list(itertools.islice(free_ids, piece_count))
            pieces = [piece | {"id": each, "digest": secrets.token_bytes()} for each in own]
            bulk.insert(connection, contents, bulk.columns_of(pieces))
            links = [{"version_id": version_id, "content_id": each} for each in own]
            bulk.insert(connection, version_contents, bulk.columns_of(links))
        if connection.dialect.name == "postgresql":
            counter = sa.func.pg_get_serial_sequence(contents.name, "id")
            connection.execute(sa.select(sa.func.setval(counter, next(free_ids))))
    loft.save(name, [np.ones(4)])


def _of_trials(server: Server, url: str, loft: Loft) -> Iterator[Row]:
    fill_experiment(url, loft, "sweep", TRIALS)
    many = f"{TRIALS:,} trials"
    yield beside(server, f"renaming {many}", lambda: loft.rename_experiment("sweep", "big"))

    def delete(name: str) -> None:
        loft.delete_experiment(name, checkpoints=True)

    yield beside(server, f"deleting {many} with their checkpoints", lambda: delete("big"))
    yield beside(server, "restoring them", lambda: loft.undelete("big"))
    if not _has_one_writer(url):
        return
    delete("big")
    # Renaming makes the new trials take the old ones' trees, as opening each would.
    fill_experiment(url, loft, "again", TRIALS)
    loft.rename_experiment("again", "big")
    yield beside(
        server,
        "restoring them when new trials have their names",
        lambda: loft.undelete("big", name="old"),
    )
    assert len(loft.trees("old/")) == len(loft.trees("big/")) == TRIALS
    assert not loft.trash()
    delete("old")
    yield beside(server, f"emptying the trash of {many}", lambda: loft.gc(empty_trash=True))


def _of_versions(server: Server, url: str, loft: Loft) -> Iterator[Row]:
    fill_tree(url, loft, "model", VERSIONS, PIECES)
    many = f"{VERSIONS} versions of {PIECES:,} pieces"
    yield beside(server, f"pruning {many} to the trash", lambda: loft.prune("model", 1))
    assert loft.undelete("model") == VERSIONS
    yield beside(server, "pruning them permanently", lambda: loft.prune("model", 1, permanent=True))
    if _has_one_writer(url):
        yield beside(server, "collecting their pieces", loft.gc)
        assert loft.usage()[0].garbage_bytes < 1000


def _has_one_writer(url: str) -> bool:
    """The longest jobs run only on SQLite, where every other write waits for their transactions."""
    return url.startswith("sqlite")


@contextmanager
def _writing(url: str) -> Iterator[sa.Connection]:
    with closing(Catalog(url)) as catalog, catalog.write() as connection:
        yield connection


def _row(
    connection: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]
) -> dict[str, object]:
    return dict(connection.execute(table.select().where(which).limit(1)).mappings().one())


def _last_id(connection: sa.Connection, table: sa.Table) -> int:
    return int(connection.scalar(sa.select(sa.func.max(table.c.id))) or 0)


def _copies(
    connection: sa.Connection,
    table: sa.Table,
    row: dict[str, object],
    changes: Sequence[Mapping[str, object]],
) -> Sequence[int]:
    """Insert a copy of `row` for each of `changes`, and return their ids."""
    kept = {name: value for name, value in row.items() if name != "id"}
    insert = table.insert().returning(table.c.id, sort_by_parameter_order=True)
    return connection.scalars(insert, [{**kept, **each} for each in changes]).all()


def _copy_version(
    connection: sa.Connection, version: dict[str, object], changes: Sequence[Mapping[str, object]]
) -> Sequence[int]:
    keyed = [{**each, "request_key": secrets.token_bytes()} for each in changes]
    ids = _copies(connection, versions, version, keyed)
    manifest = _row(connection, manifests, manifests.c.version_id == version["id"])
    connection.execute(manifests.insert(), [manifest | {"version_id": each} for each in ids])
    return ids
