"""The RPCs of trees, through a stock generated stub on a channel with default limits."""

import functools

import grpc
import numpy as np
import pytest
from blake3 import blake3
from xxhash import xxh3_64_digest

from tensorloft.proto.jax import pytree_pb2 as jax_pb
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Manifest
from tensorloft.proto.v1.trees_pb2_grpc import TreeServiceStub
from tests.support.services import fetch
from tests.support.trees import MIB, noise, same

DATA = noise(0).tobytes()
DIGEST = blake3(DATA).digest()
LEAF = {"type": jax_pb.PY_TREE_KIND_LEAF}


@pytest.fixture
def stub(server, workspace):
    metadata = [("authorization", f"Bearer {server.token}"), ("tensorloft-workspace", workspace)]
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stock = TreeServiceStub(channel)
        for name, call in vars(stock).items():
            setattr(stock, name, functools.partial(call, metadata=metadata))
        yield stock


def upload(stub, data=DATA, digest=DIGEST, size_bytes=4096):
    upload_id = stub.PlanSave(pb.PlanSaveRequest(digests=digest)).upload_id
    header = pb.UploadHeader(upload_id=upload_id, digests=digest, sizes_bytes=[size_bytes])
    rest = [pb.UploadPiecesRequest(data=data[at : at + MIB]) for at in range(0, len(data), MIB)]
    stub.UploadPieces(iter([pb.UploadPiecesRequest(header=header), *rest]))
    return upload_id


def manifest_of(nodes=(LEAF,), digest=DIGEST, **tensor):
    tensor = {"dtype": "float32", "shape": [1024], "pieces": [{"digest": digest}], **tensor}
    return Manifest(treedef={"nodes": nodes}, leaves=[{"tensor": tensor}]).SerializeToString()


def commit(stub, manifest, **header):
    header = {"version": {"name": "t"}, "manifest_size_bytes": len(manifest), **header}
    requests = pb.CommitSaveRequest(header=header), pb.CommitSaveRequest(manifest=manifest)
    return stub.CommitSave(iter(requests)).version


def refusal(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return f"{raised.value.code().name} {raised.value.details()}"


def test_a_stock_stub_saves_a_tree_and_loads_it_by_the_grpc_lane(stub, one_lane):
    array = noise(1, 6 * MIB)
    data = array.tobytes()
    digest = blake3(data).digest()
    upload_id = upload(stub, data, digest, len(data))
    commit(stub, manifest_of(digest=digest, shape=array.shape), upload_id=upload_id)
    assert same(one_lane.load("t"), array)

    *_, last = stub.PlanLoad(pb.PlanLoadRequest(ref="t"))
    [blob], [offset], [block] = (
        last.pieces.new_blobs,
        last.pieces.offsets,
        last.pieces.block_sizes_bytes,
    )
    request = pb.ReadBlobRequest(ticket=blob.ticket, offset=offset, size_bytes=len(data))
    assert b"".join(response.data for response in stub.ReadBlob(request)) == data
    checksums = [xxh3_64_digest(data[at : at + block]) for at in range(0, len(data), block)]
    assert last.pieces.checksums == b"".join(checksums)
    assert fetch(blob.url, Range=f"bytes={offset}-{offset + 9}") == (206, data[:10])


def test_one_call_saves_a_tensor_and_one_reads_a_slice(stub):
    request = pb.SaveTensorRequest(
        request_id="once", version={"name": "t"}, dtype="float32", shape=[32, 32], data=DATA
    )
    assert stub.SaveTensor(request) == stub.SaveTensor(request)
    slices = [{"index": -1}, {"start": 2, "step": 3}]
    first, *rest = stub.ReadTensor(pb.ReadTensorRequest(ref="t", slices=slices))
    assert (first.header.version.number, first.header.shape) == (1, [10])
    assert b"".join(each.data for each in rest) == noise(0).reshape(32, 32)[-1, 2::3].tobytes()
    request.shape[0] = 31
    assert "take 3,968" in refusal(stub.SaveTensor, request)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DATA[:100], "cut short"),
        (DATA + b"x", "more bytes"),
        (DATA[::-1], "do not match that digest"),
    ],
    ids=["short", "long", "changed"],
)
def test_an_upload_that_is_not_what_it_declared_stores_nothing(stub, data, cause):
    assert cause in refusal(upload, stub, data)
    assert stub.PlanSave(pb.PlanSaveRequest(digests=DIGEST)).missing == [0]
    assert refusal(commit, stub, manifest_of()).startswith("FAILED_PRECONDITION")


MALFORMED = {
    "not protobuf": (b"\xff\xff", "not a serialised"),
    "no nodes": (manifest_of(nodes=[]), "treedef"),
    "two roots": (manifest_of(nodes=[LEAF, LEAF]), "treedef"),
    "too few children": (
        manifest_of(nodes=[LEAF, {"type": jax_pb.PY_TREE_KIND_LIST, "arity": 3}]),
        "treedef",
    ),
    "a dict without keys": (
        manifest_of(nodes=[LEAF, {"type": jax_pb.PY_TREE_KIND_DICT, "arity": 1}]),
        "treedef",
    ),
    "a size that disagrees": (manifest_of(shape=[1000]), "need 4,000"),
    "an unknown dtype": (manifest_of(dtype="object"), "object"),
    "a short digest": (manifest_of(digest=b"abc"), "32 bytes"),
    "no pieces": (manifest_of(pieces=[]), "gap"),
    "a shape that overflows": (manifest_of(shape=[2**63, 2**63]), "bytes of a tensor"),
}


@pytest.mark.parametrize(("manifest", "cause"), MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_manifest_is_refused_and_leaves_no_version(stub, one_lane, manifest, cause):
    said = refusal(commit, stub, manifest, upload_id=upload(stub))
    assert said.startswith("INVALID_ARGUMENT") and cause in said
    assert one_lane.trees() == []


def test_a_commit_may_be_repeated_but_its_id_not_reused(stub):
    ids = {"upload_id": upload(stub), "request_id": "first"}
    assert commit(stub, manifest_of(), **ids) == commit(stub, manifest_of(), **ids)
    assert refusal(commit, stub, manifest_of(dtype="int32"), **ids).startswith("ALREADY_EXISTS")
    assert "cut short" in refusal(commit, stub, manifest_of(), manifest_size_bytes=9999)


def test_a_digest_is_no_key_to_another_workspaces_bytes(stub, server):
    with server.connect() as other:
        other.save("secret", np.frombuffer(DATA, np.float32))
    assert stub.PlanSave(pb.PlanSaveRequest(digests=DIGEST)).missing == [0]
    assert refusal(commit, stub, manifest_of()).startswith("FAILED_PRECONDITION")
