"""Answers that cost a pass over tensors, kept in the catalog under the tensors' content."""

import logging
from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from blake3 import blake3

from tensorloft._core.errors import StorageFull, Unavailable
from tensorloft.proto.v1.manifest_pb2 import Tensor
from tensorloft_server.programs.tables import tensor_answers
from tensorloft_server.storage.catalog import Catalog
from tensorloft_server.trees.versions import StoredVersion

log = logging.getLogger(__name__)


def content_key(question: str, workspace_id: int, *tensors: Tensor) -> bytes:
    """A digest covers bytes alone, so the key has the whole message: dtype, shape and pieces."""
    hasher = blake3(f"{question} {workspace_id}".encode())
    for tensor in tensors:
        data = tensor.SerializeToString(deterministic=True)
        hasher.update(b" %d %b" % (len(data), data))
    return hasher.digest()


def look_up(catalog: Catalog, keys: Sequence[bytes]) -> dict[bytes, bytes]:
    query = sa.select(tensor_answers.c.key, tensor_answers.c.answer)
    query = query.where(tensor_answers.c.key.in_(sa.bindparam("keys")))
    with catalog.read() as connection:
        return dict(connection.execute(query, {"keys": keys}).tuples().all())


def remember(
    catalog: Catalog,
    answers: Mapping[bytes, bytes],
    version: StoredVersion,
    other: StoredVersion | None = None,
) -> None:
    owners = {"version_id": version.id, "other_version_id": other and other.id}
    # In key order, so that two callers who write the same rows cannot deadlock.
    rows = [{"key": key, "answer": answers[key], **owners} for key in sorted(answers)]
    try:
        if rows:
            with catalog.write() as connection:
                connection.execute(catalog.insert(tensor_answers).on_conflict_do_nothing(), rows)
    except sa.exc.IntegrityError:  # Their version has just been deleted.
        pass
    except (StorageFull, Unavailable) as error:
        log.warning("a computed result could not be cached: %s", error)
