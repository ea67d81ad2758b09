"""The console's pages of usage, deletion and the trash."""

import html
import re

import numpy as np
import pytest

from tensorloft import QuotaExceeded
from tests.server.web.test_pages import next_query, rows
from tests.support.people import Visitor, new_person


@pytest.fixture
def editor(server, workspace):
    return Visitor(server, new_person(server, roles={workspace: "editor"}).token)


def submit(visitor, page, button, **typed):
    """Send the first form of `page` that has that button, as a browser would."""
    forms = re.findall("<form.*?</form>", page.text, re.S)
    form = next(each for each in forms if f">{button}</button>" in each)
    fields = re.findall(r'<input type="hidden" name="(\w+)" value="(.*?)"', form)
    sent = {name: html.unescape(value) for name, value in fields} | typed
    return visitor.post(re.search('action="(.*?)"', form)[1], **sent)


def follow(visitor, reply):
    return visitor.get(reply.headers["Location"])


@pytest.mark.parametrize("kind", ["experiment", "trial", "version"])
def test_a_deletion_lands_where_it_can_be_undone_and_acts_once(editor, loft, workspace, kind):
    with loft.trial("a &b", "c?") as trial:
        for step in 1, 2:
            trial.save({"w": np.full(2, step)}, step)
    path, name = {
        "experiment": (f"experiments/{loft.experiment('a &b').id}/delete", "a &b"),
        "trial": (f"trials/{trial.id}/delete", "a &b/c?"),
        "version": ("versions/delete?ref=a+%26b/c%3F", "a &b/c?@2"),
    }[kind]
    question = editor.get(f"/w/{workspace}/{path}")
    assert not loft.trash()
    first, second = (submit(editor, question, "Delete") for _ in range(2))
    assert [(each.kind, each.name) for each in loft.trash()] == [(kind, name)]
    [[what, _, until, _]] = rows(follow(editor, second).text)
    assert re.fullmatch(rf"{re.escape(name)} {kind.title()}, deleted by u-\w+, just now", what)
    assert until == "in 7 days"

    landing = follow(editor, first)
    for _ in range(2):
        restored = follow(editor, submit(editor, landing, "Restore it"))
        assert (restored.status, "a &amp;b" in restored.text) == (200, True)
    assert not loft.trash()
    assert "restored already" in submit(editor, landing, "Restore").text


def test_an_experiment_is_deleted_and_restored_with_its_checkpoints(editor, loft, workspace):
    with loft.trial("sweep", "a") as trial:
        saved = [trial.save({"w": np.full(2, step)}, step) for step in range(3)]
    question = editor.get(f"/w/{workspace}/experiments/{loft.experiment('sweep').id}/delete")
    assert 'name="checkpoints" value="1" checked> Also delete 3 checkpoints' in question.text
    landing = follow(editor, submit(editor, question, "Delete", checkpoints="1"))
    [[what, *_]] = rows(landing.text)
    assert "Experiment with 3 checkpoints" in what and loft.trees() == []
    submit(editor, landing, "Restore it")
    assert loft.versions("sweep/a") == saved


def test_a_restore_asks_for_a_name_if_its_own_is_taken(editor, loft, workspace):
    for name in "a", "b":
        with loft.trial("sweep", name) as trial:
            pass
    editor.post(f"/w/{workspace}/trials/{trial.id}/delete")
    loft.trial("sweep", "b").close()
    page = submit(editor, editor.get(f"/w/{workspace}/trash"), "Restore")
    assert "is now named <strong>sweep/b<" in page.text
    for refused in "a", "x\0":
        page = submit(editor, page, "Restore", new_name=refused)
        assert 'id="new_name-problem"' in page.text
    assert (
        "The entry is restored"
        in follow(editor, submit(editor, page, "Restore", new_name=" old ")).text
    )
    assert "<h1>old " in editor.get(f"/w/{workspace}/trials/{trial.id}").text


def test_what_cannot_be_deleted_or_restored_says_why(editor, loft, workspace):
    home = f"/w/{workspace}"
    loft.alias(loft.save("t", {}).ref, "production")
    page = editor.get(f"{home}/versions/delete?ref=t").text
    assert ("production" in page, ">Delete</button>" in page) == (True, False)
    for path in "trials", "experiments":
        assert editor.post(f"{home}/{path}/{'9' * 18}/delete").status == 404
        assert editor.get(f"{home}/{path}/{'9' * 18}").status == 404
    with loft.trial("sweep", "a") as trial:
        trial.flush()
        assert "still running" in editor.get(f"{home}/trials/{trial.id}/delete").text
    editor.post(f"{home}/trials/{trial.id}/delete")
    landing = editor.get(f"{home}/trash")
    editor.post(f"{home}/experiments/{loft.experiment('sweep').id}/delete")
    assert "in the trash too" in submit(editor, landing, "Restore").text


def test_usage_is_broken_down_and_a_quota_is_set_and_lifted(server, loft, workspace):
    admin, home = Visitor(server, server.token), f"/w/{workspace}"
    noise = np.frombuffer(np.random.default_rng(0).bytes(2_000_000), np.uint8)
    loft.save("small", {"w": noise[:500_000]})
    with loft.trial("sweep", "a") as trial:
        trial.save({"w": noise[500_000:]}, 1)

    def used(by):
        return [row[:2] for row in rows(admin.get(f"{home}/usage?by={by}").text)]

    assert [(name, size[:3]) for name, size in used("")] == [("sweep/a", "1.5"), ("small", "500")]
    assert [row[0] for row in used("experiment")] == ["sweep", "No experiment"]
    assert used("user") == [["admin", "2.0 MB"]]

    assert "is 1.5 MB" in follow(admin, admin.post(f"{home}/quota", quota=" 1.5\u00a0mb")).text
    assert "reached its quota" in admin.get(f"{home}/usage").text
    page = admin.get("/admin/usage").text
    while f">{workspace}</a>" not in page:
        page = admin.get(f"/admin/usage{next_query(page)}").text
    assert [workspace, "2.0 MB", "1.5 MB"] in [row[:3] for row in rows(page)]
    with pytest.raises(QuotaExceeded):
        loft.save("more", {"w": noise[::-1]})
    admin.post(f"{home}/quota", quota="None")
    loft.save("more", {"w": noise[::-1]})


def test_collecting_garbage_empties_only_a_trash_that_was_asked_about(server, loft):
    admin = Visitor(server, server.token)
    loft.delete(loft.save("t", {}).ref)
    question = admin.get("/admin/gc")
    assert "Freed" in submit(admin, question, "Collect").text and len(loft.trash()) == 1
    loft.delete(loft.save("t", {}).ref)
    question = submit(admin, question, "Collect", empty_trash="1")
    assert (question.status, len(loft.trash())) == (409, 2)
    assert (
        "permanently deleted from the trash"
        in submit(admin, question, "Collect", empty_trash="1").text
    )
    assert not loft.trash()


def test_the_trash_is_searched_by_name_kind_and_user(editor, loft, cli, workspace):
    for name in "École/100%", "other":
        loft.delete(loft.save(name, {}))
    loft.trial("école", "a").close(), loft.delete_experiment("école")
    for words, names in {
        " ÉCOLE ": ["école", "École/100%@1"],
        "version école": ["École/100%@1"],
        "%": ["École/100%@1"],
        "admin oth": ["other@1"],
        "nothing": [],
    }.items():
        assert [each.name for each in loft.trash(words)] == names
    page = editor.get(f"/w/{workspace}/trash?find=OTHER").text
    assert [row[0].split()[0] for row in rows(page)] == ["other@1"]
    assert "Nothing in the trash matches" in editor.get(f"/w/{workspace}/trash?find=x%00").text
    assert "other@1" not in cli("trash", "list", "école").stdout
