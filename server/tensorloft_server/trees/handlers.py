"""`TreeService`."""

import math
from collections.abc import Iterator
from functools import partial

from grpc import ServicerContext as Context
from xxhash import xxh3_64_intdigest

from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import MANIFEST_BYTES
from tensorloft._core.refs import Ref
from tensorloft._values.chunks import ChunkReader
from tensorloft._values.framing import MESSAGE_BYTES
from tensorloft._values.structure.paths import decode_path, format_path
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft.proto.jax import pytree_pb2
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Leaf, Manifest
from tensorloft_server.access.caller import Role
from tensorloft_server.access.calls import RpcService, current_caller
from tensorloft_server.trees import wire
from tensorloft_server.trees.ranks import Rank
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import Metric, NewVersion, Retention
from tensorloft_server.trees.wire import encode_version


class TreeHandlers:
    """Messages in, messages out. The rules are in `Trees`."""

    def __init__(self, trees: Trees) -> None:
        self._trees = trees

    def ListTrees(self, request: pb.ListTreesRequest, context: Context) -> pb.ListTreesResponse:
        found, token = self._trees.list_trees(
            current_caller(), request.prefix, request.page_size, request.page_token
        )
        return pb.ListTreesResponse(newest=map(encode_version, found), next_page_token=token)

    def ListVersions(
        self, request: pb.ListVersionsRequest, context: Context
    ) -> pb.ListVersionsResponse:
        page = request.page_size, request.page_token
        if request.HasField("trial_id"):
            rows, token = self._trees.list_of_trial(current_caller(), request.trial_id, *page)
            listed = [encode_version(*row) for row in rows]
            return pb.ListVersionsResponse(versions=listed, next_page_token=token)
        found, token = self._trees.list_versions(current_caller(), request.name, *page)
        return pb.ListVersionsResponse(versions=map(encode_version, found), next_page_token=token)

    def GetVersion(self, request: pb.GetVersionRequest, context: Context) -> pb.GetVersionResponse:
        version = self._trees.resolve(current_caller(), request.ref)
        return pb.GetVersionResponse(version=encode_version(version))

    def GetBestVersion(
        self, request: pb.GetBestVersionRequest, context: Context
    ) -> pb.GetBestVersionResponse:
        version, value, metric = self._trees.best(
            current_caller(), request.trial_id, _metric(request.metric)
        )
        return pb.GetBestVersionResponse(
            version=encode_version(version), value=value, direction_unknown=not metric.has_direction
        )

    def GetLatestVersion(
        self, request: pb.GetLatestVersionRequest, context: Context
    ) -> pb.GetLatestVersionResponse:
        line = self._trees.line_of(current_caller(), request.trial_id, request.attempt_key)
        return pb.GetLatestVersionResponse(version=encode_version(line[-1]) if line else None)

    def ScoreVersion(
        self, request: pb.ScoreVersionRequest, context: Context
    ) -> pb.ScoreVersionResponse:
        version = self._trees.score(current_caller(), request.ref, dict(request.scores))
        return pb.ScoreVersionResponse(version=encode_version(version))

    def SetAlias(self, request: pb.SetAliasRequest, context: Context) -> pb.SetAliasResponse:
        version = self._trees.aliases.set(
            current_caller(), request.ref, request.alias, _expected(request), request.request_id
        )
        return pb.SetAliasResponse(version=encode_version(version))

    def DeleteAlias(
        self, request: pb.DeleteAliasRequest, context: Context
    ) -> pb.DeleteAliasResponse:
        caller = current_caller()
        self._trees.aliases.remove(caller, request.ref, _expected(request), request.request_id)
        return pb.DeleteAliasResponse()

    def ListAliasChanges(
        self, request: pb.ListAliasChangesRequest, context: Context
    ) -> pb.ListAliasChangesResponse:
        page, token = self._trees.aliases.changes(
            current_caller(), request.ref, request.page_size, request.page_token
        )
        return pb.ListAliasChangesResponse(
            changes=map(wire.encode_alias_change, page), next_page_token=token
        )

    def GetTreeDef(self, request: pb.GetTreeDefRequest, context: Context) -> pb.GetTreeDefResponse:
        version = self._trees.resolve(current_caller(), request.ref)
        treedef = self._trees.outline(version).manifest.treedef
        return pb.GetTreeDefResponse(version=encode_version(version), treedef=treedef)

    def GetTensorTable(
        self, request: pb.GetTensorTableRequest, context: Context
    ) -> Iterator[pb.GetTensorTableResponse]:
        version = self._trees.resolve(current_caller(), request.ref)
        return wire.encode_table(version, self._trees.outline(version))

    def ReadTensor(
        self, request: pb.ReadTensorRequest, context: Context
    ) -> Iterator[pb.ReadTensorResponse]:
        version = self._trees.resolve(current_caller(), request.ref)
        outline, path = self._trees.outline(version), decode_path(request.path)
        number = outline.leaf_number(path)
        leaf = Leaf()
        leaf.CopyFrom(outline.leaf(number))
        if not leaf.HasField("tensor"):
            raise InvalidInput(
                f"{format_path(path)} of {version.ref} is not a tensor; load the tree to read this "
                "value"
            )
        leaf.tensor.ClearField("pieces")
        dtype = dtype_named(leaf.tensor.dtype)
        selection, shape = wire.decode_slices(request.slices, dtype.grid(leaf.tensor.shape))
        size_bytes = math.prod(shape) * dtype.cell_bytes
        yield pb.ReadTensorResponse(
            header=pb.TensorHeader(
                version=encode_version(version), leaf=leaf, shape=shape, size_bytes=size_bytes
            )
        )
        if not request.header_only:
            reader = ChunkReader(self._trees.loads.read(version, number, selection))
            while data := b"".join(reader.take(MESSAGE_BYTES)):
                yield pb.ReadTensorResponse(data=data, checksum=xxh3_64_intdigest(data))

    def SaveTensor(self, request: pb.SaveTensorRequest, context: Context) -> pb.SaveTensorResponse:
        new = self._describe(request.version)
        size_bytes = dtype_named(request.dtype).checked_size_bytes(request.shape, "the tensor")
        if size_bytes != len(request.data):
            raise InvalidInput(
                f"`data` has {len(request.data):,} bytes, but {request.dtype} values in the shape "
                f"{tuple(request.shape)} take {size_bytes:,} bytes"
            )
        manifest = Manifest()
        manifest.treedef.nodes.add(type=pytree_pb2.PY_TREE_KIND_LEAF)
        tensor = manifest.leaves.add(tensor={"dtype": request.dtype, "shape": request.shape}).tensor
        with self._trees.writing(new, request.request_id) as draft:
            if size_bytes:
                tensor.pieces.add(digest=draft.add([request.data]))
            made = draft.commit(manifest)
        return pb.SaveTensorResponse(version=encode_version(made.version), warnings=made.warnings)

    def PlanSave(self, request: pb.PlanSaveRequest, context: Context) -> pb.PlanSaveResponse:
        upload_id, missing = self._trees.saves.plan(
            current_caller(), request.upload_id, wire.decode_digests(request.digests)
        )
        return pb.PlanSaveResponse(upload_id=upload_id, missing=missing)

    def UploadPieces(self, requests: Iterator[bytes], context: Context) -> pb.UploadPiecesResponse:
        first, chunks = wire.header_and_data(pb.UploadPiecesRequest, requests)
        header = first.header
        digests = wire.decode_digests(header.digests)
        self._trees.saves.upload(
            current_caller(), header.upload_id, digests, header.sizes_bytes[:], chunks
        )
        return pb.UploadPiecesResponse()

    def CommitSave(self, requests: Iterator[bytes], context: Context) -> pb.CommitSaveResponse:
        first, chunks = wire.header_and_data(pb.CommitSaveRequest, requests)
        header, saves, reader = first.header, self._trees.saves, ChunkReader(chunks)
        new = self._describe(header.version)
        MANIFEST_BYTES.check(header.manifest_size_bytes, "the manifest")
        manifest, receipt = bytearray(), b""
        for chunk in reader.take(header.manifest_size_bytes):
            manifest += chunk  # It grows in place, where joining would hold all of it twice.
        if len(manifest) < header.manifest_size_bytes or not reader.at_end():
            raise InvalidInput(
                f"the manifest does not have the {header.manifest_size_bytes:,} bytes that the "
                "header declares, so it may have been cut short; send the manifest again"
            )
        if header.HasField("rank"):
            made, receipt = saves.commit_rank(header.upload_id, new, _rank(header.rank), manifest)
        else:
            ids = header.upload_id, header.request_id
            made = saves.commit(*ids, new, manifest, unless_stored=header.unless_stored)
        if made is None:
            return pb.CommitSaveResponse(receipt=receipt)
        return pb.CommitSaveResponse(
            version=encode_version(made.version), receipt=receipt, warnings=made.warnings
        )

    def AwaitRanks(self, request: pb.AwaitRanksRequest, context: Context) -> pb.AwaitRanksResponse:
        version, missing = self._trees.saves.poll_ranks(
            request.upload_id, self._describe(request.version), _rank(request.rank), request.receipt
        )
        return pb.AwaitRanksResponse(
            version=encode_version(version) if version else None, missing_ranks=missing
        )

    def ReportRank(self, request: pb.ReportRankRequest, context: Context) -> pb.ReportRankResponse:
        new, rank = self._describe(request.version), _rank(request.rank)
        self._trees.saves.report_rank(new, rank, request.reason, request.message)
        return pb.ReportRankResponse()

    def AbortSave(self, request: pb.AbortSaveRequest, context: Context) -> pb.AbortSaveResponse:
        self._trees.saves.abort(current_caller(), request.upload_id)
        return pb.AbortSaveResponse()

    def PlanLoad(
        self, request: pb.PlanLoadRequest, context: Context
    ) -> Iterator[pb.PlanLoadResponse]:
        loads = self._trees.loads
        version = self._trees.resolve(current_caller(), request.ref)
        manifest, _ = self._trees.outline(version).subtree(decode_path(request.path))
        yield pb.PlanLoadResponse(
            header=pb.PlanHeader(
                version=encode_version(version),
                blob_folder=str(loads.blob_folder or "").encode(errors="replace").decode(),
                store_id=loads.store_id,
                url_host_is_guess=loads.url_host_is_guess,
            )
        )
        reader = ChunkReader(self._trees.outlines.serialised(version, manifest))
        while data := b"".join(reader.take(MESSAGE_BYTES)):
            yield pb.PlanLoadResponse(manifest=data)
        found = loads.plan(version, manifest, can_decode=pb.ENCODING_BLOCKS in request.encodings)
        for pieces in wire.encode_locations(found, partial(loads.access, version)):
            yield pb.PlanLoadResponse(pieces=pieces)

    def ReadBlob(self, request: pb.ReadBlobRequest, context: Context) -> Iterator[bytes]:
        return self._trees.loads.read_blob(
            current_caller(), request.ticket, request.offset, request.size_bytes
        )

    def DeleteVersions(
        self, request: pb.DeleteVersionsRequest, context: Context
    ) -> pb.DeleteVersionsResponse:
        count = self._trees.delete(
            current_caller(),
            request.ref,
            request.all_versions,
            request.request_id,
            request.permanent,
        )
        return pb.DeleteVersionsResponse(deleted_count=count)

    def PruneVersions(
        self, request: pb.PruneVersionsRequest, context: Context
    ) -> pb.PruneVersionsResponse:
        count = self._trees.prune(
            current_caller(),
            request.name,
            request.trial_id if request.HasField("trial_id") else None,
            _retention(request),
            request.permanent,
        )
        return pb.PruneVersionsResponse(deleted_count=count)

    def _describe(self, message: pb.NewVersion) -> NewVersion:
        caller = current_caller()
        new = NewVersion(
            caller.require(Role.EDITOR),
            message.name,
            message.step if message.HasField("step") else None,
            message.metadata_json,
            message.trial_id if message.HasField("trial_id") else None,
            metrics=dict(sorted(message.metrics.items())),
            retention=_retention(message.retention) if message.HasField("retention") else None,
            save_time=message.save_time,
            inputs=[str(Ref.parse(each)) for each in message.inputs],
        )
        return self._trees.saves.describe(caller, new, message.attempt_key)


def _expected(request: pb.SetAliasRequest | pb.DeleteAliasRequest) -> int | None:
    return request.expected_number if request.HasField("expected_number") else None


def _retention(message: pb.Retention | pb.PruneVersionsRequest) -> Retention:
    return Retention(message.keep_last, message.keep_best, _metric(message.metric))


def _metric(message: pb.Metric) -> Metric:
    return Metric(message.tag, message.maximize, message.by_name)


def _rank(message: pb.Rank) -> Rank:
    return Rank(message.save_id, message.index, message.count, message.first_rank_wins)


def services(trees: Trees) -> list[RpcService]:
    descriptor = pb.DESCRIPTOR.services_by_name["TreeService"]
    return [RpcService(descriptor, TreeHandlers(trees), unparsed={"UploadPieces", "CommitSave"})]
