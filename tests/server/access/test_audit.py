"""The audit record."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tensorloft import PermissionDenied, StorageFull, Unauthenticated
from tensorloft._core.settings import Settings
from tensorloft_server.access.audit import record, record_failed_login
from tensorloft_server.access.audit_log import AuditFilter, AuditLog
from tensorloft_server.access.service import Access
from tensorloft_server.access.tables import audit_entries
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.endpoints import Endpoints
from tensorloft_server.storage.schema import now_us
from tensorloft_server.storage.store import open_blobs, open_catalog, open_store
from tests.faults.test_full_disk import cramped, disk, fill  # noqa: F401  (Fixtures.)
from tests.support.people import new_person


@pytest.fixture(params=["sqlite", "postgres"])
def inside(request, tmp_path):
    """The catalog, the access domain and the first admin of a server that does not listen."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    settings = Settings(data=tmp_path)
    with closing(open_catalog(tmp_path, url)) as catalog:
        store = open_store(catalog, open_blobs(tmp_path, None))
        access = Access(Runtime(settings, store, Endpoints(settings, 0, 0)))
        yield catalog, access, access.authenticate(access.bootstrap(None))


def test_an_accounts_whole_life_is_recorded_without_its_secrets(server, loft, workspace):
    ada = new_person(server, "first secret", roles={workspace: "viewer"})
    loft.access.grant(ada.name, "viewer")  # Changes nothing, as a retry would.
    loft.access.remove_member(ada.name)
    token = loft.access.login(ada.name, ada.password)
    with server.connect(token=token) as own:
        own.access.set_password("second secret", current=ada.password)
        own.access.revoke_token(own.access.tokens()[0].id)
        own.access.logout()
    for name in ada.name, ada.name, "typed secret":
        with pytest.raises(Unauthenticated):
            loft.access.login(name, "wrong secret")
    loft.access.update_user(ada.name, active=False)

    entries = loft.access.audit(target=ada.name)[::-1]
    assert [(each.user, each.action) for each in entries] == [
        ("admin", "user.create"),
        ("admin", "role.grant"),
        ("admin", "role.grant"),
        ("admin", "token.create"),
        ("admin", "role.revoke"),
        (ada.name, "login.succeed"),
        (ada.name, "user.password"),
        (ada.name, "token.revoke"),
        (ada.name, "login.end"),
        ("", "login.fail"),
        ("admin", "user.update"),
    ]
    assert dict(entries[-2].details) == {"reason": "wrong password", "count": "2"}
    recent = str(loft.access.audit(since=entries[0].time.ToDatetime(UTC)))
    assert not any(secret in recent for secret in (" secret", token, ada.token))


def test_a_workspaces_admin_sees_only_its_entries(server, loft, workspace):
    boss, editor = (new_person(server, roles={workspace: role}) for role in ("admin", "editor"))
    with server.connect(token=boss.token) as own:
        own.access.rename_workspace(f"{workspace}-b", workspace=workspace)
        assert [(each.action, each.target, each.workspace) for each in own.access.audit()] == [
            (action, target, f"{workspace}-b")
            for action, target in [
                ("workspace.rename", workspace),
                ("role.grant", editor.name),
                ("role.grant", boss.name),
                ("workspace.create", workspace),
            ]
        ]
        assert len(own.access.audit(action="role", user="ADMIN", limit=1)) == 1
        assert own.access.audit(until=datetime(2000, 1, 1)) == own.access.audit(action="rol") == []
        with pytest.raises(PermissionDenied):
            own.access.audit(workspace=1)
    with server.connect(token=editor.token) as own, pytest.raises(PermissionDenied):
        own.access.audit()


def test_the_command_prints_and_filters_entries(cli, workspace):
    cli("workspace", "quota", workspace, "1GB")
    [row] = json.loads(
        cli("audit", "-w", workspace, "--since", "1h", "--limit", 1, "--json").stdout
    )
    assert (row["user"], row["action"], row["target"]) == ("admin", "workspace.quota", workspace)
    assert datetime.fromisoformat(row["time"]) <= datetime.now(UTC)
    assert "bytes=1000000000" in cli("audit", "--target", workspace).stdout
    assert "No entries" in cli("audit", "--until", "2000-01-01").stderr
    assert "not a time" in cli("audit", "--since", "yesterday", check=False).stderr


def test_people_log_in_and_read_the_record_on_a_full_disk(cramped):  # noqa: F811
    ada = new_person(cramped, "a password", admin=True)
    with cramped.connect() as loft:
        fill(cramped.data.with_name("filler"))
        with pytest.raises(StorageFull):  # Once the database's own slack has gone.
            for number in range(10_000):
                loft.access.add_workspace(f"filler{number}")
        token = loft.access.login(ada.name, ada.password)
    with cramped.connect(token=token) as own:
        assert own.access.audit(limit=1)[0].action == "login.succeed"


def test_deletions_aliases_and_shares_leave_a_trace(server, loft, workspace):
    ada = new_person(server, roles={workspace: "editor"})
    with loft.trial("sweep", "a") as trial:
        trial.save([1], step=1)
    loft.save("t", [1]), loft.save("t", [2])
    with server.connect(token=ada.token, workspace=workspace) as hers:
        hers.alias("t@1", "best"), hers.alias("t@2", "best"), hers.unalias("t@best")
        board = hers.boards.launch(trial_ids=[trial.id], wait=False)
        link = hers.boards.share(board.id)
        hers.boards.unshare(board.id, link.id), hers.boards.kill(board.id)
        hers.delete("t@1"), hers.undelete("t@1"), hers.prune("t", 1)
        hers.delete_trial("sweep", "a"), hers.delete_experiment("sweep")
    loft.gc(empty_trash=True)

    found = loft.access.audit(workspace=workspace, user=ada.name)[::-1]
    assert [(each.action, each.target, dict(each.details)) for each in found] == [
        ("alias.set", "t@best", {"to": "t@1"}),
        ("alias.set", "t@best", {"to": "t@2", "from": "t@1"}),
        ("alias.remove", "t@best", {"from": "t@2"}),
        ("share.create", board.id, {"link": link.id, "weights": "false", "seconds": "604800"}),
        ("share.revoke", board.id, {"link": link.id}),
        ("version.delete", "t@1", {"saved_by": "admin"}),
        ("version.restore", "t@1", {}),
        ("version.delete", "t@1", {"saved_by": "admin"}),
        ("trial.delete", "sweep/a", {"run_by": "admin"}),
        ("experiment.delete", "sweep", {"trials": "0"}),
    ]
    [emptied] = loft.access.audit(workspace=workspace, action="trash.empty")
    assert (emptied.user, emptied.target) == ("admin", "gc")
    assert dict(emptied.details) == {"versions": "1", "trials": "1", "experiments": "1"}


def test_an_entry_lasts_only_if_its_deed_does_and_pages_miss_none(inside):
    catalog, access, admin = inside
    with pytest.raises(ZeroDivisionError), catalog.write() as connection:
        record(connection, admin, "tree.delete", "undone")
        raise ZeroDivisionError
    with catalog.write() as connection:
        for number in range(3):
            record(connection, admin, "tree.delete", f"%\0{number}", workspace_id=1)
    wanted = AuditFilter(action="tree")
    first, token = access.audit.page(admin, wanted, 2, "")
    rest, end = access.audit.page(admin, wanted, 2, token)
    assert ([each.target for each in first + rest], end) == ([rf"%\x00{n}" for n in "210"], "")
    assert access.audit.page(admin, AuditFilter(target="%\0" + "1"), 0, "")[0] == first[1:]


def test_failed_logins_share_an_entry_and_old_entries_go(inside):
    catalog, access, admin = inside
    for _ in range(20):
        record_failed_login(catalog, "", "unknown user")
    with catalog.write() as connection:
        old = {
            "time_us": now_us() - 2 * 86_400 * 10**6,
            "action": "a",
            "target": "",
            "details": "{}",
        }
        connection.execute(audit_entries.insert(), [old] * 1500)
    for keep_days, left in (0, 1000), (3, 1000), (1, 0):
        AuditLog(catalog, keep_days).expire()
        assert len(access.audit.page(admin, AuditFilter(action="a"), 1000, "")[0]) == left
    [failures], _ = access.audit.page(admin, AuditFilter(action="login"), 0, "")
    assert failures.details["count"] == "20"
