"""With no option set, cleaning up loses nothing that can be restored, and leaks nothing."""

import json

import numpy as np
import pytest

from tensorloft import NotFound, QuotaExceeded
from tests.server.admin.test_usage import picture, usage
from tests.server.contents.histories import all_load, history, save_all
from tests.support.people import Visitor
from tests.support.trees import MIB, blob_files, noise, same


def test_only_a_gc_that_is_told_to_empties_the_trash(cli, loft):
    loft.delete(loft.save("t", noise(0)))
    loft.gc(), cli("gc")
    assert loft.undelete("t@1") and same(loft.load("t"), noise(0))
    loft.delete("t@1")
    assert json.loads(cli("gc", "--empty-trash", "--json").stdout)["emptied_count"] >= 1
    assert loft.trash() == []


def test_the_quota_counts_the_trash_and_only_its_own_oldest_entries_make_way(
    server, loft, workspace
):
    with server.connect() as elsewhere:
        elsewhere.delete(theirs := elsewhere.save(workspace, noise(99, MIB)))
        loft.access.set_quota(5.5 * MIB, workspace=workspace)
        for seed in range(8):
            loft.delete(loft.save("t", noise(seed, MIB)))
            found = usage(loft, workspace)
            assert max(found.used_bytes + found.trash_bytes, found.stored_bytes) <= 5.5 * MIB
        assert [each.name for each in loft.trash()] == [f"t@{n}" for n in (8, 7, 6, 5, 4)]
        loft.save("large", noise(8, 3 * MIB))
        assert [each.name for each in loft.trash()] == ["t@8", "t@7"]
        assert loft.undelete("t@7") and same(loft.load("t"), noise(6, MIB))
        assert elsewhere.undelete(theirs) == 1
        elsewhere.delete(theirs, permanent=True)


def test_logged_media_makes_the_trash_give_way_too(loft, workspace):
    loft.delete(loft.save("t", noise(0, MIB)))
    loft.access.set_quota(MIB + 30_000, workspace=workspace)
    with loft.trial("sweep", "a") as trial:
        trial.log_image("sample", picture(0), step=0)
    assert loft.trash() == []


def test_a_refused_save_costs_no_trash_and_an_admin_sees_it(server, cli, loft, workspace):
    loft.delete(loft.save("t", noise(0, MIB)))
    loft.access.set_quota(2 * MIB, workspace=workspace)
    assert usage(loft, workspace).refusal_time is None
    for _ in range(2):
        with pytest.raises(QuotaExceeded):
            loft.save("u", noise(1, 3 * MIB))
    found = usage(loft, workspace)
    assert found.refusal_time and found.refusal_reason == "quota" and len(loft.trash()) == 1
    assert f"Writes to {workspace} were refused (quota)" in cli("usage").stdout
    assert json.loads(cli("usage", "--json").stdout)
    assert [e.workspace for e in loft.access.audit(action="write.refuse")].count(workspace) == 1
    for path in "/admin/usage", f"/w/{workspace}/usage":
        page = Visitor(server, server.token).get(path).text
        assert f"<strong>{workspace}</strong> were refused" in page


def test_gc_erases_a_deleted_tensor_that_patches_rest_on(start_server):
    server = start_server()
    with server.connect() as loft:
        saved = save_all(loft, history(4))
        loft.compact()
        newest = max(saved.pop("t@4").values(), key=np.size).tobytes()

        def is_stored():
            return any(newest in path.read_bytes() for path in blob_files(server.data))

        loft.delete("t@1"), loft.delete("t@4", permanent=True)
        assert is_stored()
        loft.gc()
        assert not is_stored()
        assert loft.undelete("t@1") and all_load(loft, saved)


def test_versions_of_more_pieces_than_one_transaction_deletes_go_for_good(loft, workspace):
    pieces = list(np.arange(3000.0).reshape(-1, 1))
    for _ in range(5):
        loft.save("t", pieces)
    assert loft.prune("t", keep_last=1, permanent=True) == 4
    assert loft.trash() == [] and usage(loft, workspace).trash_bytes == 0
    with pytest.raises(NotFound, match="has no version 1"):
        loft.load("t@1")
    assert same(loft.load("t"), pieces)
    loft.delete("t@5", permanent=True), loft.gc()
    assert usage(loft, workspace).stored_bytes == 0
