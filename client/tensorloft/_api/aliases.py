"""Aliases: names for versions, such as `model@production`, that can be moved."""

from dataclasses import dataclass
from datetime import UTC, datetime

from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.refs import Ref
from tensorloft._transport.connection import new_request_id
from tensorloft._transport.paging import items
from tensorloft._values.versions import Version, decode_version, ref_text
from tensorloft.proto.v1 import trees_pb2 as pb

Expected = str | int | Version | None


@dataclass(frozen=True, kw_only=True)
class AliasChange:
    """One entry in the history of an alias."""

    alias: str
    ref: str | None
    """The version that the alias was moved to, or None if the alias was removed."""
    user: str
    time: datetime


def set_alias(session: Session, ref: str | Version, alias: str, expected: Expected) -> Version:
    utf8(alias, "the alias")
    request = pb.SetAliasRequest(
        ref=session.ref_to_read(ref),
        alias=alias,
        expected_number=_number(expected),
        request_id=new_request_id(),
    )
    return decode_version(session.trees.SetAlias(request).version)


def delete_alias(session: Session, ref: str, expected: Expected) -> None:
    request = pb.DeleteAliasRequest(
        ref=ref_text(ref), expected_number=_number(expected), request_id=new_request_id()
    )
    session.trees.DeleteAlias(request)


def history(session: Session, ref: str) -> list[AliasChange]:
    request = pb.ListAliasChangesRequest(ref=ref_text(ref))
    return [
        AliasChange(
            alias=each.alias,
            ref=each.ref or None,
            user=each.user,
            time=each.change_time.ToDatetime(UTC),
        )
        for each in items(session.trees.ListAliasChanges, request, "changes")
    ]


def _number(expected: Expected) -> int | None:
    if isinstance(expected, str | Version):
        if (number := Ref.parse(ref_text(expected)).number) is None:
            raise InvalidInput(
                f"expected is {expected!r}; pass an exact version, as NAME@N or N, or pass 0 if "
                "the alias must not exist yet"
            )
        return number
    return None if expected is None else whole_number(expected, "expected", range(2**63))
