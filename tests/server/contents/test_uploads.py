"""`UploadService`, as a stock stub sees it: what a ticket, a URL and a digest cannot do."""

import base64
import hashlib
import http.client
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
import pytest
from blake3 import blake3
from xxhash import xxh3_64_digest

import tensorloft
from tensorloft._values.codecs import layout_of, patch_block
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1 import trees_pb2
from tensorloft.proto.v1 import uploads_pb2 as pb
from tensorloft.proto.v1.uploads_pb2_grpc import UploadServiceStub
from tests.support.nudging import nudged
from tests.support.people import new_person
from tests.support.server import ServerProcess, wait_for
from tests.support.trees import blob_files, find_stored, flip, noise, same

SIZE = 4096


@pytest.fixture(scope="module")
def folder_server(tmp_path_factory, private_home):
    with ServerProcess(tmp_path_factory.mktemp("uploads") / "data") as server:
        yield server
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture(scope="module")
def bucket_server(tmp_path_factory, private_home, s3):
    data = tmp_path_factory.mktemp("uploads") / "data"
    with ServerProcess(data, "--blobs", s3.new_prefix()) as server:
        yield server
    assert "Traceback" not in server.log(), server.log()


def digest(array):
    return blake3(array.tobytes()).digest()


def open_put(url, array, **headers):
    parts = urlsplit(url)
    link = http.client.HTTPConnection(parts.netloc, timeout=60)
    link.putrequest("PUT", parts._replace(scheme="", netloc="").geturl())
    for name, value in {"Content-Length": array.nbytes, **headers}.items():
        link.putheader(name, value)
    link.endheaders()
    return link


def put(url, array, **headers):
    with closing(open_put(url, array, **headers)) as link:
        link.send(array.tobytes())
        response = link.getresponse()
        return response.status, response.getheader("ETag", "")


class ByHand:
    """An upload of one blob of one piece."""

    def __init__(self, server, loft, lane, size_bytes=SIZE):
        self.server, self.trees = server, loft._session.trees
        self.stub = loft._session.connection.stub(UploadServiceStub)
        self.id = self.trees.PlanSave(trees_pb2.PlanSaveRequest()).upload_id
        sizes = {"size_bytes": size_bytes, "part_bytes": size_bytes}
        self.blob = self.stub.BeginBlob(pb.BeginBlobRequest(upload_id=self.id, lane=lane, **sizes))
        self.receipt = ""

    def write(self, array):
        if self.blob.path:
            (self.server.data / "blobs" / self.blob.path).write_bytes(array.tobytes())
        else:
            status, self.receipt = self.put(array)
            assert status in (200, 204)
        return self

    def put(self, array, signed=None):
        if self.blob.urls:
            return put(self.blob.urls[0], array)
        md5 = hashlib.md5((array if signed is None else signed).tobytes()).digest()
        url = self.stub.SignPart(pb.SignPartRequest(ticket=self.blob.ticket, md5=md5)).url
        return put(url, array, **{"Content-MD5": base64.b64encode(md5).decode()})

    def finish(self, array, claimed=None, **changes):
        fields = {
            "ticket": self.blob.ticket,
            "digests": digest(array if claimed is None else claimed),
            "sizes_bytes": [array.nbytes],
            "checksums": xxh3_64_digest(array.tobytes()),
            "receipts": [self.receipt],
        }
        self.stub.FinishBlob(pb.FinishBlobRequest(**fields | changes))

    def commit(self, name, array):
        manifest = encode_tree(array).manifest
        manifest.leaves[0].tensor.pieces[0].digest = digest(array)
        data = manifest.SerializeToString()
        header = {"upload_id": self.id, "version": {"name": name}, "manifest_size_bytes": len(data)}
        self.trees.CommitSave([trees_pb2.CommitSaveRequest(header=header, manifest=data)])


@pytest.mark.parametrize(
    ("store", "lane"),
    [("folder_server", pb.WRITE_LANE_HTTP), ("bucket_server", pb.WRITE_LANE_BUCKET)],
)
def test_a_url_that_is_used_again_cannot_change_a_finished_blob(request, store, lane):
    server, tensor = request.getfixturevalue(store), noise(1)
    with server.connect() as loft:
        upload = ByHand(server, loft, lane).write(tensor)
        upload.finish(tensor)
        upload.finish(tensor)
        assert upload.put(noise(2))[0] in (404, 409)
        upload.commit("replayed", tensor)
        assert upload.put(noise(2))[0] in (404, 409)
        assert same(loft.load("replayed"), tensor)
        assert loft.version("replayed").sent_bytes == SIZE


def test_a_blob_is_not_finished_under_a_part_that_is_still_arriving(folder_server):
    tensor = noise(3, 8 << 20)
    with folder_server.connect() as loft:
        upload = ByHand(folder_server, loft, pb.WRITE_LANE_HTTP, tensor.nbytes).write(tensor)
        with closing(open_put(upload.blob.urls[0], tensor)) as slow:
            slow.send(tensor.tobytes()[: 7 << 20].replace(b"a", b"b"))
            path, _ = find_stored(folder_server.data, tensor[-64:])
            wait_for(lambda: path.read_bytes() != tensor.tobytes())
            with pytest.raises(tensorloft.Conflict):
                upload.finish(tensor, checksums=bytes(32 * 8))
        assert path.suffix == ".part"


def test_a_bucket_refuses_a_damaged_part_and_keeps_none_of_an_abandoned_blob(bucket_server):
    with bucket_server.connect() as loft:
        upload = ByHand(bucket_server, loft, pb.WRITE_LANE_BUCKET)
        assert upload.put(noise(5), signed=noise(4))[0] == 400
        request = {"ticket": upload.blob.ticket, "md5": bytes(16)}
        unchecked = upload.stub.SignPart(pb.SignPartRequest(**request)).url
        assert put(unchecked, noise(5))[0] in (400, 403)
        for wrong in {"md5": b"short"}, {"number": 1}:
            with pytest.raises(tensorloft.InvalidInput):
                upload.stub.SignPart(pb.SignPartRequest(**request | wrong))
        upload.write(noise(4))
        upload.trees.AbortSave(trees_pb2.AbortSaveRequest(upload_id=upload.id))
        loft.gc(empty_trash=True)
        assert upload.put(noise(4))[0] == 404


@pytest.mark.parametrize("ranks", [{}, {"world_size": 2, "save_id": "job"}], ids=["alone", "ranks"])
@pytest.mark.parametrize(
    ("store", "lane"),
    [("folder_server", pb.WRITE_LANE_LOCAL), ("bucket_server", pb.WRITE_LANE_BUCKET)],
)
def test_a_false_digest_does_not_reach_another_users_save(request, store, lane, ranks):
    server = request.getfixturevalue(store)
    true, false, honest = (noise([seed, len(ranks)]) for seed in (6, 7, 8))
    other = new_person(server)
    with server.connect(token=other.token) as first, server.connect() as loft:
        for written, claimed in (false, true), (honest, honest):
            upload = ByHand(server, first, lane).write(written)
            upload.finish(written, claimed)
            upload.commit("claimed", claimed)
        with server.connect() as second:
            waiting = ranks and second.save_async("t", [true, honest], rank=1, **ranks)
            version = loft.save("t", [true, honest], **ranks)
            assert not waiting or waiting.result() == version
        assert same(loft.load(version), [true, honest])
        assert version.sent_bytes <= SIZE * (1 + bool(ranks))


def test_false_bytes_cannot_pass_for_a_repair(folder_server):
    tensor = noise(9)
    with folder_server.connect() as loft:
        loft.save("repaired", tensor)
        flip(*find_stored(folder_server.data, tensor))
        loft.fsck(deep=True)
        upload = ByHand(folder_server, loft, pb.WRITE_LANE_LOCAL).write(noise(10))
        with pytest.raises(tensorloft.InvalidInput, match="do not match that digest"):
            upload.finish(noise(10), claimed=tensor)
    with folder_server.connect(lane="local") as loft:
        loft.save("other", tensor)
        assert same(loft.load("repaired"), tensor)


def test_what_is_missing_short_or_misdescribed_is_refused(folder_server):
    server, tensor = folder_server, noise(11)
    with server.connect() as loft:
        with pytest.raises(tensorloft.Conflict, match="is missing parts"):
            ByHand(server, loft, pb.WRITE_LANE_LOCAL).finish(tensor)
        for lane, size_bytes in (0, 1), (pb.WRITE_LANE_HTTP, 0), (pb.WRITE_LANE_HTTP, 1 << 63):
            with pytest.raises(tensorloft.InvalidInput):
                ByHand(server, loft, lane, size_bytes)
        upload = ByHand(server, loft, pb.WRITE_LANE_HTTP)
        [url] = upload.blob.urls
        assert [put(url, noise(0, size))[0] for size in (SIZE - 4, SIZE + 4)] == [400, 400]
        assert put(url[:-1] + "1", tensor)[0] == 400
        assert put(url[:-3] + "/0", tensor)[0] == 401
        local = ByHand(server, loft, pb.WRITE_LANE_LOCAL).blob.ticket
        assert put(f"{server.http}/uploads/{local}/0", tensor)[0] == 401
        for wrong in {"sizes_bytes": [8]}, {"checksums": b""}, {"receipts": []}, {"digests": b""}:
            with pytest.raises(tensorloft.InvalidInput):
                upload.finish(tensor, **wrong)
        with server.connect(token=new_person(server).token) as other:
            request = pb.FinishBlobRequest(ticket=upload.blob.ticket)
            with pytest.raises(tensorloft.NotFound):
                other._session.connection.stub(UploadServiceStub).FinishBlob(request)
        with pytest.raises(tensorloft.InvalidInput, match="do not match that digest"):
            upload.write(noise(12)).finish(tensor)


def test_a_vanished_clients_blobs_are_collected(start_server):
    server = start_server("--upload-idle-s", 3, "--gc-interval-s", 0.1)
    with server.connect() as loft:
        for lane in pb.WRITE_LANE_LOCAL, pb.WRITE_LANE_HTTP:
            upload = ByHand(server, loft, lane).write(noise(0))
        wait_for(lambda: not blob_files(server.data))
        assert put(upload.blob.urls[0], noise(0))[0] == 409
        assert blob_files(server.data) == []


def test_a_patch_is_stored_only_if_it_gives_its_digest(loft):
    base, stub = noise(0), loft._session.connection.stub(UploadServiceStub)
    loft.save("base", base)
    upload_id = loft._session.trees.PlanSave(trees_pb2.PlanSaveRequest()).upload_id
    new = nudged(base)
    block = patch_block(new.view(np.uint8), base.view(np.uint8), layout_of("float32"))

    def refused(*cases, tail=b""):
        header = pb.PatchesHeader(
            upload_id=upload_id,
            digests=b"".join(digest(result) for result, _, _ in cases),
            sizes_bytes=[SIZE] * len(cases),
            base_digests=b"".join(digest(old) for _, old, _ in cases),
        )
        data = b"".join(len(each).to_bytes(4, "little") + each for _, _, each in cases)
        return stub.UploadPatches(
            [pb.UploadPatchesRequest(header=header, data=data + tail)]
        ).refused

    wrong = (noise(1), base, block), (noise(2), noise(3), block), (noise(4), base, block[:-1])
    assert refused(*wrong, (new, base, block)) == [0, 1, 2]
    assert loft.save("t", [new, noise(1)]).sent_bytes == SIZE
    assert same(loft.load("t"), [new, noise(1)])
    for bad, tail in (b"", b""), (bytes(1 << 20), b""), (block, b"x"):
        with pytest.raises(tensorloft.InvalidInput):
            refused((new, base, bad), tail=tail)
