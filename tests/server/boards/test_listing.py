"""Filters, orders and pages."""

import itertools

import pytest

import tensorloft
from tensorloft.proto.v1 import tensorboards_pb2 as pb
from tensorloft.proto.v1.tensorboards_pb2_grpc import TensorboardServiceStub
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.boards.listing import BoardFilter, Order, Search, SortKey
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tests.server.boards.crowd import add_crowd
from tests.server.boards.visits import RUNNING, TERMINATED, log_experiment

ADMIN = Caller(1, "admin", "", True, {}, 1)
MEMBER = Caller(2, "crowd-2", "", False, {2: Role.VIEWER, 4: Role.VIEWER}, 2)
COLUMNS = {
    "workspace_ids": "workspace_id",
    "user_ids": "user_id",
    "states": "state",
    "experiment_ids": "experiment_id",
}
FILTERS = [
    {},
    {"workspace_ids": [1]},
    {"workspace_ids": [4]},
    {"workspace_ids": [2, 3]},
    {"user_ids": [1]},
    {"user_ids": [4]},
    {"states": [RUNNING]},
    {"states": [TERMINATED]},
    {"experiment_ids": [1]},
    {"experiment_ids": [2]},
    {"experiment_ids": [1, 2], "user_ids": [1, 2], "workspace_ids": [1]},
    {"workspace_ids": [1], "states": [RUNNING]},
    {"workspace_ids": [1], "states": [TERMINATED], "user_ids": [2]},
    {"workspace_ids": [1], "user_ids": [4]},
]


def crowded(folder, count, database=None):
    catalog = open_store(open_catalog(folder, database), open_blobs(folder, None)).catalog
    return catalog, add_crowd(catalog, count)


def ids(boards):
    return [board.id for board in boards]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_pages_hold_exactly_the_matching_records_in_order(database, request, tmp_path):
    url = request.getfixturevalue("postgres_url") if database == "postgres" else None
    catalog, rows = crowded(tmp_path, 300, url)
    with catalog.read() as connection:
        for parts, key, descending in itertools.product(FILTERS, SortKey, (False, True)):
            matching = [
                row for row in rows if all(row[COLUMNS[name]] in parts[name] for name in parts)
            ]
            matching.sort(key=lambda row: (row[key.value], row["id"]), reverse=descending)
            expected, order = [row["id"] for row in matching], Order(key, descending)
            search = Search(connection, ADMIN, BoardFilter(all_workspaces=True, **parts))

            first, token = search.page(order, 7, "")
            rest, end = search.page(order, 1000, token) if token else ([], "")

            assert (ids(first + rest), end) == (expected, ""), (parts, order)
            assert search.count() == len(expected)
            assert ids(search.slice(order, 3, 5)) == expected[3:8]

        theirs = Search(connection, MEMBER, BoardFilter(all_workspaces=True))
        assert {board.workspace_id for board in theirs.page(Order(), 1000, "")[0]} == {2, 4}
    catalog.close()


def test_the_work_of_a_page_does_not_grow_with_the_records(tmp_path):
    def work(count):
        """SQLite's own count of its instructions, for the second page of each listing."""
        catalog, _ = crowded(tmp_path / str(count), count)
        done, orders = [], [Order(key, True) for key in SortKey if key is not SortKey.WORKSPACE]
        with catalog.read() as connection:
            ticks = itertools.count()
            driver = connection.connection.driver_connection
            driver.set_progress_handler(lambda: next(ticks) < 0, 10)
            for parts, order in itertools.product(FILTERS, orders):
                search = Search(connection, ADMIN, BoardFilter(all_workspaces=True, **parts))
                before = next(ticks)
                search.page(order, 20, search.page(order, 20, "")[1])
                done.append((next(ticks) - before, parts, order))
        catalog.close()
        return done

    for (few, *listing), (many, *_) in zip(work(1000), work(10_000), strict=True):
        assert 0 < many <= 2 * few, listing


def test_the_client_filters_by_user_workspace_state_and_experiment(
    server, loft, member, experiment
):
    other, colleague = log_experiment(loft, "other", ["a"]), member("editor")
    c = loft.boards.launch([experiment.id], description="c")
    a = colleague.loft.boards.launch(trial_ids=[other.trials[0].id], description="a")
    b = loft.boards.kill(loft.boards.launch([experiment.id, other.id], description="b").id)
    listing = loft.boards.list

    assert listing() == [c, a, b]
    assert listing(sort_by=" Description", descending=True, limit=2) == [c, b]
    assert listing(users=f" {colleague.name.upper()} ") == [a]
    assert listing(users=["nobody"]) == listing(limit=0) == []
    assert listing(states="live") == listing(states=[RUNNING]) == [c, a]
    assert listing(states=["STATE_TERMINATED"]) == [b]
    assert listing(experiment_ids=[other.id]) == [a, b]
    assert listing(id_prefix=c.id[:13].upper()) == [c]
    assert colleague.loft.boards.list(all_workspaces=True, experiment_ids=other.id) == [a, b]
    with server.connect() as elsewhere:
        assert elsewhere.boards.list(workspace_ids=[c.workspace_id]) == [c, a, b]
        assert elsewhere.boards.list(experiment_ids=[other.id]) == []


def test_an_outsider_lists_none_of_a_workspaces_boards(member, board):
    outsider = member(None).loft

    assert board not in outsider.boards.list(all_workspaces=True)
    assert outsider.boards.list(all_workspaces=True, id_prefix=board.id) == []
    with pytest.raises(tensorloft.PermissionDenied):
        outsider.boards.list(workspace_ids=[board.workspace_id])


def test_a_bad_listing_names_its_cause(loft):
    for options, words in (
        ({"states": ["asleep"]}, "not a state"),
        ({"sort_by": "size"}, "start_time"),
        ({"limit": -1}, "limit"),
        ({"id_prefix": "%"}, "UUID"),
        ({"experiment_ids": range(2000)}, "1,000"),
    ):
        with pytest.raises(tensorloft.InvalidInput, match=words):
            loft.boards.list(**options)
    for fields in {"page_token": "nonsense"}, {"page_size": -1}, {"sort_by": 9}:
        with pytest.raises(tensorloft.InvalidInput, match=next(iter(fields))):
            stub = loft._session.connection.stub(TensorboardServiceStub)
            stub.ListTensorboards(pb.ListTensorboardsRequest(**fields))
