"""The console's pages of users, workspaces and the audit record."""

import re
from datetime import date, timedelta
from urllib.parse import urlencode

import pytest

from tensorloft import Unauthenticated
from tests.server.web.test_pages import next_query, rows
from tests.support.people import Person, Visitor, new_person
from tests.support.receiver import Receiver


@pytest.fixture
def admin(server):
    return Visitor(server, server.token)


def user_path(server, person):
    with server.connect(token=person.token) as client:
        return f"/admin/users/{client.access.whoami().id}"


def problem(reply):
    """The field that a refused form marks."""
    return re.search(r'id="(\w+)-problem"', reply.text)[1]


def test_a_form_that_is_sent_twice_adds_one_user_workspace_or_token(server, admin, loft, workspace):
    def twice(path, **fields):
        return [admin.post(path, request_id=workspace, **fields) for _ in range(2)]

    name = f"new-{workspace}"
    first, second = twice("/admin/workspaces", name=name)
    assert first.headers["Location"] == second.headers["Location"]
    first, second = twice(
        "/admin/users", name=f"\u00a0{name} ", password="long one ", again="long one"
    )
    assert first.headers["Location"] == second.headers["Location"]
    Visitor(server).log_in(Person(name.upper(), "long one", ""))
    first, second = twice(first.headers["Location"].replace("?done=add", "/tokens"))
    assert "already submitted, and created a token" in admin.get(second.headers["Location"]).text
    with server.connect(token=re.search(r'value="(tl_.*?)"', first.text)[1]) as client:
        assert client.access.whoami().name == name


@pytest.mark.parametrize(
    ("path", "fields", "wrong"),
    [
        ("/admin/users", {"name": " "}, "name"),
        ("/admin/users", {"name": "ADMIN"}, "name"),
        ("/admin/users", {"name": "x", "display_name": "a\0"}, "display_name"),
        ("/admin/users", {"name": "x", "password": "hunter2"}, "again"),
        ("/admin/users", {"name": "x", "password": " ", "again": " "}, "password"),
        ("/admin/users", {"name": "x", "password": "hunter2", "again": "hunter2"}, "password"),
        ("/admin/users/1/password", {"password": "hunter2", "again": "b"}, "again"),
        ("/admin/users/1/name", {"display_name": "x" * 9999}, "display_name"),
        ("/admin/workspaces", {"name": "12"}, "name"),
        *(("/w/1/quota", {"quota": q}, "quota") for q in ("", "500", "1,5 GB", "9" * 15 + "TB")),
        ("/w/1/name", {"name": ""}, "name"),
        ("/w/1/members", {"username": "nobody at all", "role": "viewer"}, "username"),
        ("/w/1/members", {"username": "admin", "role": "owner"}, "role"),
    ],
)
def test_a_refused_form_marks_its_field_and_repeats_no_password(admin, path, fields, wrong):
    reply = admin.post(path, **fields)
    assert (reply.status // 100, problem(reply)) == (4, wrong)
    assert "hunter2" not in reply.text


def test_no_admin_can_lock_themselves_or_the_first_admin_out(server, loft, workspace):
    ada = new_person(server, admin=True)
    visitor = Visitor(server, ada.token)
    for path in user_path(server, ada), "/admin/users/1":
        for change in "disable", "demote":
            assert f"/{change}" not in visitor.get(path).text
            assert visitor.post(f"{path}/{change}").status == 409

    lead = new_person(server, roles={workspace: "admin"})
    visitor, path = Visitor(server, lead.token), f"/w/{workspace}/members"
    before = [member] = loft.access.members()
    assert rows(visitor.get(path).text) == [[lead.name, "Admin", "You"]]
    assert problem(visitor.post(path, username=lead.name.upper(), role="viewer")) == "username"
    assert visitor.post(f"{path}/{member.user_id}/remove").status == 409
    assert loft.access.members() == before


def test_each_change_to_a_user_does_what_it_says(server, admin, loft):
    ada = new_person(server)
    path, states = user_path(server, ada), []
    for change in "promote", "disable", "disable", "demote", "enable":
        assert 'role="status"' in admin.get(admin.post(f"{path}/{change}").headers["Location"]).text
        [[name, *_]] = rows(admin.get(f"/admin/users?find=+{ada.name.upper()}").text)
        states.append(name.removeprefix(ada.name).strip())
    assert states == ["Server admin", *["Server admin Disabled"] * 2, "Disabled", ""]
    with pytest.raises(Unauthenticated), server.connect(token=ada.token) as client:
        client.access.whoami()
    assert admin.get(f"/admin/users/{'9' * 18}").status == 404


@pytest.mark.parametrize("role", ["viewer", "editor", "admin"])
def test_every_link_that_a_role_is_shown_opens(server, loft, workspace, role):
    visitor = Visitor(server, new_person(server, roles={workspace: role}).token)
    new_person(server, roles={workspace: "viewer"})
    home = next(f"/w/{each.id}/" for each in loft.access.workspaces() if each.name == workspace)
    seen, waiting = set(), {f"{home}boards"}
    while waiting:
        seen.add(path := waiting.pop())
        reply = visitor.get(path)
        assert (reply.status, "/admin/" in reply.text) == (200, False), path
        waiting |= set(re.findall(f'(?:href|<form action)="({home}.*?)"', reply.text)) - seen
    assert {f"{home}members", f"{home}usage", f"{home}trash"} <= seen
    assert ({f"{home}audit", f"{home}settings"} <= seen) == (role == "admin")


def test_the_audit_record_is_filtered_and_paged(server, admin, loft, workspace):
    lead, ada = new_person(server, roles={workspace: "admin"}), new_person(server)
    with server.connect(token=lead.token, workspace=workspace) as client:
        for number in range(101):
            client.access.grant(ada.name, ["viewer", "editor"][number % 2])
    visitor, path = Visitor(server, lead.token), f"/w/{workspace}/audit"

    def show(**query):
        return visitor.get(f"{path}?{urlencode(query)}")

    first = show(user=f" {lead.name.upper()}", action="Role ").text
    assert rows(first)[0][1:] == [lead.name, "role.grant", ada.name, "role viewer · was editor"]
    assert [row[4] for row in rows(visitor.get(path + next_query(first)).text)] == ["role viewer"]
    [[time, *made]] = rows(show(target=f"{workspace} ").text)
    assert made[:2] == ["admin", "workspace.create"]
    day = date.fromisoformat(time[:10])
    assert len(rows(show(target=workspace, since=day, until=day).text)) == 1
    assert not rows(show(target=workspace, since=day + timedelta(1)).text)
    assert "No entry matches" in show(until=day - timedelta(1)).text
    assert rows(show(since="0001-01-01", until="9999-12-31", user=" ").text)
    assert problem(show(since="01/02/2024")) == "since"
    assert problem(show(since=day, until=day - timedelta(1))) == "until"
    assert problem(show(user="a\0")) == "user"
    # What belongs to no workspace is on the server's page alone.
    assert not rows(show(action="user", workspace="").text)
    assert rows(admin.get(f"/admin/audit?action=user&target={ada.name}").text)


def test_the_audit_record_matches_parts_and_lists_its_actions(admin, loft, workspace):
    for name in "LR-sweep", "100%":
        loft.trial(name, "a").close()
        loft.delete_experiment(name)

    def targets(query):
        return [row[3] for row in rows(admin.get(f"/w/{workspace}/audit?{query}").text)]

    assert targets("action=delete") == ["100%", "LR-sweep"]
    assert targets("target=sweep+lr") == ["LR-sweep"]
    assert targets("target=%25") == ["100%"]
    assert '<option value="experiment.delete">' in admin.get(f"/w/{workspace}/audit").text


def test_granting_a_member_another_role_first_says_what_will_change(server, admin, loft, workspace):
    lead, path = new_person(server, roles={workspace: "admin"}), f"/w/{workspace}/members"
    before = loft.access.members()
    asked = " ".join(admin.post(path, username=lead.name.upper(), role="viewer").text.split())
    assert "already <strong>an admin</strong>" in asked
    assert "no longer be able to log, save, delete or launch boards, or to grant roles" in asked
    assert loft.access.members() == before
    assert admin.post(path, username=lead.name, role="viewer", was="admin").status == 303
    assert loft.access.members() != before


def test_a_webhook_is_added_once_tested_and_removed(admin, loft):
    with Receiver() as receiver:
        scope = loft.access.add_workspace(f"hooked-{receiver.server_port}").id
        form = {"url": receiver.url, "scope": scope, "event": "trial.failed", "request_id": "1"}
        encoded = {"Content-Type": "application/x-www-form-urlencoded"}
        refused, *added = (
            admin.send("POST", "/admin/webhooks", urlencode({**form, "stall": stall}), encoded)
            for stall in ("soon", "1h", "1h")
        )
        assert problem(refused) == "stall"
        [secret] = {re.search(r"whsec_[\w+/=]+", each.text)[0] for each in added}
        [webhook] = [e for e in loft.webhooks.list() if f":{receiver.server_port}/" in e.url]
        tested = admin.get(admin.post(f"/admin/webhooks/{webhook.id}/test").headers["Location"])
        admin.post(f"/admin/webhooks/{webhook.id}/remove")
    assert [each["event"] for each in receiver.messages] == ["test"]
    assert "Delivered" in tested.text
    assert secret not in tested.text
    assert "unguessable" not in tested.text + added[0].text
    assert webhook.id not in [each.id for each in loft.webhooks.list()]
