"""Managing webhooks, and how messages travel."""

import base64
import json
import sqlite3
import time
from contextlib import closing

import pytest

import tensorloft
from tensorloft_server.webhooks import posting
from tests.server.runs.launches import FAILED, RUNNING
from tests.server.webhooks.test_events import live_run
from tests.support.backends import arguments_for
from tests.support.receiver import Receiver
from tests.support.server import SERVER_FORKS, wait_for


def listed(loft, webhook):
    return next(each for each in loft.webhooks.list() if each.id == webhook.id)


def test_the_signature_is_that_of_the_standards_example():
    secret = base64.b64decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    signed = "msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", b'{"test": 2432232314}'
    assert posting.signature(secret, *signed) == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_the_commands_add_test_list_and_remove(cli, loft, server, receiver):
    added = json.loads(
        cli("webhook", "add", "-", "--json", input=f"\ufeff{receiver.url}\r\n").stdout
    )
    assert "already" in cli("webhook", "add", receiver.url, check=False).stderr
    cli("webhook", "test", added["id"])
    [(path, headers, body)] = receiver.requests
    secret = base64.b64decode(added["secret"].removeprefix("whsec_"))
    expected = posting.signature(secret, headers["webhook-id"], headers["webhook-timestamp"], body)
    assert (path, headers["webhook-signature"]) == ("/services/unguessable", expected)

    receiver.status = 307
    refusal = cli("webhook", "test", added["id"], check=False).stderr
    assert "307, a redirect" in refusal
    assert len(receiver.requests) == 2
    shown = cli("webhook", "list").stdout + cli("webhook", "list", "--json").stdout
    assert f"127.0.0.1:{receiver.server_port}/..." in shown
    cli("webhook", "remove", added["id"])
    assert "no webhook" in cli("webhook", "remove", added["id"], check=False).stderr
    everything = refusal + shown + str(loft.access.audit(action="webhook")) + server.log()
    assert "webhook.remove" in everything
    assert "unguessable" not in everything
    assert added["secret"] not in everything


@pytest.mark.parametrize("url", ["", "127.0.0.1/x", "file:///x", "http://", "http://127.0.0.1:x/"])
def test_what_is_no_url_is_refused(loft, url):
    with pytest.raises(tensorloft.InvalidInput, match="https://HOST/PATH"):
        loft.webhooks.add(url)


def test_an_unknown_event_is_refused(loft, receiver):
    with pytest.raises(tensorloft.InvalidInput, match=r"choose from trial\.failed"):
        loft.webhooks.add(receiver.url, events="failed")


def test_the_rule_for_addresses():
    """It only judges text, and opens no socket."""
    assert all(map(posting.is_forbidden, ["169.254.1.1", "::ffff:169.254.1.1", "fe80::1"]))
    assert not any(map(posting.is_forbidden, ["127.0.0.1", "::1", "10.0.0.1", "localhost"]))


def test_a_name_is_judged_by_the_address_that_it_has(receiver, monkeypatch):
    monkeypatch.setattr(posting, "is_forbidden", lambda host: host != "localhost")
    url = receiver.url.replace("127.0.0.1", "localhost")
    outcome = posting.post(url, b"secret", {"id": "1", "text": "", "url": ""}, "")
    assert "no webhook may call" in outcome.error
    assert not receiver.requests


def test_a_webhook_hears_of_its_workspace_or_of_all(server, workspace, loft, receiver):
    loft.webhooks.add(receiver.url)
    with Receiver() as everywhere, server.connect() as admin:
        admin.access.add_workspace(f"{workspace}-other")
        for_all = loft.webhooks.add(everywhere.url, all_workspaces=True, events="trial.failed")
        with server.connect(workspace=f"{workspace}-other") as other:
            live_run(other).launch().end(FAILED)
        assert everywhere.wait(1)[0]["text"].startswith(f"[{workspace}-other] Trial sweep/a")
        loft.webhooks.remove(for_all)
    assert receiver.events_until_marker(loft) == []


def test_a_receiver_that_hangs_delays_nothing_else(loft, receiver):
    with Receiver() as hanging:
        hanging.may_answer.clear()
        stuck = loft.webhooks.add(hanging.url)
        loft.webhooks.add(receiver.url)
        for name in "ab":
            live_run(loft, name).launch().end(FAILED)
        receiver.wait(2)
        assert (listed(loft, stuck).waiting_count, listed(loft, stuck).tried) == (2, None)
        loft.webhooks.remove(stuck)


def test_a_restart_keeps_messages_and_a_restore_sends_no_old_news(start_server, receiver, tmp_path):
    server, receiver.status = start_server(), 500
    with server.connect() as loft:
        webhook = loft.webhooks.add(receiver.url)
        live_run(loft, "failed").launch().end(FAILED)
        wait_for(lambda: "status 500" in listed(loft, webhook).error)
        alive, dead = live_run(loft, "alive").launch(), live_run(loft, "dead").launch()
        loft.backup(tmp_path / "backup")
        alive.report(RUNNING, timeout_s=2)
        dead.report(RUNNING, timeout_s=2)
        expired = time.time() + 2
        server.stop()
        receiver.status = 200
        wait_for(lambda: time.time() > expired)
        server.start()
        receiver.wait(1)
        alive.report(RUNNING)
        receiver.wait(2)
        assert receiver.events_until_marker(loft) == ["trial.failed", "trial.crashed"]
    assert receiver.messages[1]["trial"] == "dead"
    assert receiver.messages[0]["id"] == receiver.requests[0][1]["webhook-id"]
    server.stop()

    receiver.messages.clear()
    restore = "restore", tmp_path / "backup", "--data", tmp_path / "restored"
    assert SERVER_FORKS.run("-m", "tensorloft", *restore).returncode == 0
    with start_server(data=tmp_path / "restored").connect() as loft:
        assert receiver.events_until_marker(loft) == []
    with closing(sqlite3.connect(tmp_path / "restored/catalog.sqlite")) as database:
        assert database.execute("SELECT count(due_us) FROM webhook_watches").fetchone() == (0,)


@pytest.mark.slow
def test_replicas_send_each_message_once(start_server, receiver, request, tmp_path):
    arguments = *arguments_for("postgres+folder", request), "--blobs", tmp_path / "blobs"
    first, second = start_server(*arguments), start_server(*arguments)
    with first.connect() as loft, second.connect() as other:
        loft.webhooks.add(receiver.url, stall_s=0.2)
        for number in range(5):
            live_run(loft, f"crashed {number}").launch(timeout_s=0.1)
            live_run(other, f"failed {number}").launch().end(FAILED)
        stalled = live_run(loft, "stalled").launch()
        wait_for(lambda: stalled.report(RUNNING) or len(receiver.messages) >= 11)
        events = receiver.events_until_marker(loft)
        wait_for(lambda: not loft.webhooks.list()[0].waiting_count)
    assert sorted(events) == ["trial.crashed"] * 5 + ["trial.failed"] * 5 + ["trial.stalled"]
    assert len(receiver.requests) == 12
