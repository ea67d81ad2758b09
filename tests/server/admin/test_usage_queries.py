"""A report on every workspace takes the queries of a report on one, and has the same figures."""

import re
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from tensorloft import QuotaExceeded
from tensorloft_server.access.caller import Role
from tensorloft_server.admin.quotas import Quotas
from tensorloft_server.admin.refusals import Refusals
from tensorloft_server.admin.usage import Usage
from tensorloft_server.runs import trash as run_trash
from tensorloft_server.storage.schema import metadata, now_us
from tensorloft_server.storage.store import open_catalog
from tests.server.admin.test_usage import picture
from tests.server.contents.histories import history, save_all
from tests.server.runs.local_store import ADMIN
from tests.support.trees import MIB, noise

BREAKDOWNS = "user", "experiment", "tree"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, start_server):
    """A server that changes nothing by itself, and its catalog in this process."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    idle = "--gc-interval-s", 0, "--compact-idle-s", 0
    server = start_server(*idle, *(["--database", url] if url else []))
    with closing(open_catalog(server.data, url)) as catalog:
        usage = Usage(SimpleNamespace(catalog=catalog, blobs=None), Refusals(catalog))
        yield SimpleNamespace(server=server, catalog=catalog, usage=usage)


def add_workspace(server, size):
    """Return the id of a new workspace in which no figure is 0.

    All such workspaces have the same names and some of the same bytes. `size` sets them apart.
    """
    with server.connect() as admin:
        workspace = admin.access.add_workspace(f"w{size}")
    with server.connect(workspace=workspace.name) as loft:
        for experiment in "kept", "deleted":
            with loft.trial(experiment, "a", capture=False) as trial:
                for step in range(size):
                    trial.log({"loss": step}, step=step)
                    trial.log_image("sample", picture(len(experiment) + step), step=step)
                    trial.save([noise(0), noise(len(experiment) + step)], step=step)
        loft.delete_experiment("deleted")
        save_all(loft, history(3, 20_000 * size))
        loft.compact("t")
        loft.delete("t@3", permanent=True)  # It is still the base of a patch.
        loft.delete(loft.save("trash", noise(50, 1024 * size)))
        loft.delete(loft.save("garbage", noise(51, 1024 * size)), permanent=True)
        loft.access.set_quota(size * MIB, workspace=workspace.name)
        with pytest.raises(QuotaExceeded):
            loft.save("large", noise(52, 2 * size * MIB))
        loft.usage()  # It records the refusal.
    return workspace.id


@contextmanager
def statements():
    found = []

    def note(_connection, _cursor, statement, *_):
        found.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield found
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


def test_more_workspaces_take_no_more_statements(store):
    first = add_workspace(store.server, 1)

    def run():
        with statements() as of_reports:
            store.usage.of_workspaces(ADMIN)
            for by in BREAKDOWNS:
                store.usage.breakdown(ADMIN, by)
        with statements() as of_quota, pytest.raises(QuotaExceeded):
            Quotas(store.catalog, Refusals(store.catalog)).admit(first, MIB)
        return of_reports, of_quota

    of_reports, of_quota = run()
    for size in 2, 3:
        add_workspace(store.server, size)

    assert run() == (of_reports, of_quota)
    sums = [each for each in of_quota if "sum(" in each]
    assert sums and all("workspace_id" in each and "GROUP BY" not in each for each in sums)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_a_quota_check_finds_versions_trials_and_contents_by_index(store):
    workspace_id = add_workspace(store.server, 1)
    quotas = Quotas(store.catalog, Refusals(store.catalog))
    with statements() as found, pytest.raises(QuotaExceeded):
        quotas.admit(workspace_id, MIB)

    with store.catalog.read() as connection:
        steps = [
            step.detail
            for each in found
            for step in connection.exec_driver_sql(
                f"EXPLAIN QUERY PLAN {each}", (1,) * each.count("?")
            )
        ]

    scanned = set(re.findall(r"SCAN (?:TABLE )?(\w+)", "\n".join(steps)))
    assert scanned & metadata.tables.keys() <= {"blobs", "leases"}  # Neither has such an index.


def test_an_admin_gets_the_figures_that_each_workspaces_viewer_gets(store):
    ids = [add_workspace(store.server, size) for size in (1, 2, 3)]
    with store.catalog.write() as connection:  # As when emptying the trash is interrupted.
        run_trash.give_up(connection, now_us(), ids[-1])
    viewers = [
        replace(ADMIN, is_admin=False, roles={each: Role.VIEWER}, workspace_id=each)
        for each in (1, *ids)
    ]

    empty, *filled = found = store.usage.of_workspaces(ADMIN)

    assert found == [row for each in viewers for row in store.usage.of_workspaces(each)]
    assert empty.used_bytes == empty.stored_bytes == empty.version_count == 0
    for each in filled:
        assert all(vars(each).values()), each
    for by in BREAKDOWNS:
        rows = {row for each in viewers for row in store.usage.breakdown(each, by)}
        assert rows and set(store.usage.breakdown(ADMIN, by)) == rows
