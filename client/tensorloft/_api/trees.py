"""Listing and deleting trees and their versions."""

from collections.abc import Mapping
from typing import Any

from tensorloft._api.logged_values import as_scalars
from tensorloft._api.session import Session
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.refs import tree_name
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.paging import items
from tensorloft._values.versions import Version, decode_version
from tensorloft.proto.v1 import trees_pb2 as pb


def list_trees(session: Session, prefix: str = "") -> list[Version]:
    utf8(prefix, "the prefix")
    request = pb.ListTreesRequest(prefix=prefix)
    return list(map(decode_version, items(session.trees.ListTrees, request, "newest")))


def list_versions(session: Session, name: str) -> list[Version]:
    request = pb.ListVersionsRequest(name=session.ref_to_read(tree_name(name)))
    return read_versions(session, request)


def get_version(session: Session, ref: str | Version) -> Version:
    request = pb.GetVersionRequest(ref=session.ref_to_read(ref))
    return decode_version(session.trees.GetVersion(request).version)


def score(session: Session, ref: str | Version, scores: Mapping[str, Any]) -> Version:
    request = pb.ScoreVersionRequest(ref=session.ref_to_read(ref), scores=dict(as_scalars(scores)))
    return decode_version(session.trees.ScoreVersion(request).version)


def delete(session: Session, ref: str | Version, all_versions: bool, permanent: bool) -> int:
    request = pb.DeleteVersionsRequest(
        ref=session.ref_to_read(ref),
        all_versions=bool(all_versions),
        request_id=new_request_id(),
        permanent=bool(permanent),
    )
    return session.trees.DeleteVersions(request).deleted_count


def prune(session: Session, name: str, keep_last: int, permanent: bool) -> int:
    request = pb.PruneVersionsRequest(
        name=session.ref_to_read(tree_name(name)),
        keep_last=whole_number(keep_last, "keep_last", range(1, 2**32)),
        permanent=bool(permanent),
    )
    return session.trees.PruneVersions(request).deleted_count


def read_versions(session: Session, request: pb.ListVersionsRequest) -> list[Version]:
    return list(map(decode_version, items(session.trees.ListVersions, request, "versions")))
