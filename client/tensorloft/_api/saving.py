"""Saving trees, now or in the background."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from tensorloft._api.session import Session
from tensorloft._core.errors import InvalidInput
from tensorloft._core.limits import RANKS
from tensorloft._core.names import utf8, whole_number
from tensorloft._core.progress import Progress
from tensorloft._transport.upload import Ranks, Upload
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.manifests.sources import EncodedTree
from tensorloft._values.versions import Version, describe_version
from tensorloft.proto.v1 import trees_pb2 as pb


def save(
    session: Session,
    name: str,
    tree: Any,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    rank: int = 0,
    world_size: int = 1,
    save_id: str | None = None,
    timeout_s: float = 600.0,
) -> Version:
    new = describe_version(name, step, metadata)
    return save_now(session, new, tree, describe_ranks(rank, world_size, save_id, timeout_s))


def save_async(
    session: Session,
    name: str,
    tree: Any,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    *,
    rank: int = 0,
    world_size: int = 1,
    save_id: str | None = None,
    timeout_s: float = 600.0,
) -> Future[Version]:
    new = describe_version(name, step, metadata)
    return save_later(session, new, tree, describe_ranks(rank, world_size, save_id, timeout_s))


def save_now(session: Session, new: pb.NewVersion, tree: Any, ranks: Ranks | None) -> Version:
    session.saves.finish()  # Or an earlier state could become the newest version.
    return Upload(session.connection, new, encode_tree(tree), ranks=ranks).run()


def save_later(
    session: Session,
    new: pb.NewVersion,
    tree: Any,
    ranks: Ranks | None,
    then: Callable[[Version], Version] = lambda version: version,
) -> Future[Version]:
    def capture() -> Callable[[], Version]:
        upload = Upload(session.connection, new, encode_tree(tree, capture=True), ranks=ranks)
        return lambda: then(upload.run())

    return session.saves.submit(new.name, capture)


def save_encoded(
    session: Session,
    name: str,
    encoded: EncodedTree,
    *,
    step: int | None = None,
    metadata: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    unless_stored: bool = False,
) -> Version:
    new = describe_version(name, step, metadata)
    session.saves.finish()
    return Upload(
        session.connection, new, encoded, progress=progress, unless_stored=unless_stored
    ).run()


def describe_ranks(
    rank: int, world_size: int, save_id: str | None, timeout_s: float
) -> Ranks | None:
    count = whole_number(world_size, "world_size", range(1, RANKS.maximum + 1))
    index = whole_number(rank, "rank", range(count))
    if count == 1:
        return None
    if not save_id:
        raise InvalidInput(
            "a save by several ranks needs a save_id that they share, such as a random string that "
            "rank 0 sends to the others when the job starts"
        )
    utf8(save_id, "the save_id")
    return Ranks(pb.Rank(save_id=save_id, index=index, count=count), timeout_s)
