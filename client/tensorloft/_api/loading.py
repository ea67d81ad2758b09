"""Loading trees, tensors and structure."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from tensorloft._api.lazy_tensor import LazyTensor
from tensorloft._api.session import Session
from tensorloft._core.errors import NotFound, Unavailable
from tensorloft._core.refs import Ref
from tensorloft._transport.download import Download
from tensorloft._transport.spool.journal import destinations
from tensorloft._transport.spool.saves import SpooledTree, newest_checkpoint
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path
from tensorloft._values.structure.treedefs import LEAF
from tensorloft._values.versions import Version
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Leaf, Literal, Manifest

T = TypeVar("T")


def load(
    session: Session,
    ref: str | Version,
    path: Any = (),
    like: Any = None,
    framework: str = "numpy",
    trust_callbacks: bool = False,
    *,
    dequantize: bool = False,
) -> Any:
    def decode(opened: Download | SpooledTree) -> Any:
        return decode_tree(
            opened.outline,
            opened.fetch,
            like=like,
            framework=framework,
            trust_callbacks=trust_callbacks,
            dequantize=dequantize,
        )

    return read_version(session, ref, path, decode)


def tensor(
    session: Session, ref: str | Version, path: Any = (), *, dequantize: bool = False
) -> LazyTensor:
    return LazyTensor(
        session.connection, session.lanes, session.ref_to_read(ref), as_path(path), dequantize
    )


def stream(
    session: Session,
    ref: str | Version,
    framework: str = "numpy",
    *,
    path: Any = (),
    dequantize: bool = False,
) -> Iterator[tuple[str, Any]]:
    from tensorloft._api.streaming import stream_tensors

    return stream_tensors(open_version(session, ref, path), framework, dequantize)


def treedef(session: Session, ref: str | Version) -> PyTreeDefProto:
    treedef = session.trees.GetTreeDef(pb.GetTreeDefRequest(ref=session.ref_to_read(ref))).treedef
    leaves = [Leaf(literal=Literal())] * sum(node.type == LEAF for node in treedef.nodes)
    Outline(Manifest(treedef=treedef, leaves=leaves))  # JAX crashes on a malformed one.
    return treedef


def open_version(session: Session, ref: str | Version, path: Any = ()) -> Download:
    return Download(session.connection, session.lanes, session.ref_to_read(ref), as_path(path))


def read_version(
    session: Session, ref: str | Version, path: Any, read: Callable[[Download | SpooledTree], T]
) -> T:
    """Call `read` with the version, which comes from the spool if the server lacks it."""
    if spooled := only_in_spool(session, ref):
        with suppress(NotFound):  # It has been sent meanwhile, and its file removed.
            return read(spooled.at(path) if as_path(path) else spooled)
    return read(open_version(session, ref, path))


def only_in_spool(session: Session, ref: str | Version) -> SpooledTree | None:
    """Return the spool's checkpoint for `TREE@step=N`, if the server lacks it."""
    if isinstance(ref, Version) or (wanted := Ref.parse(ref)).step is None:
        return None
    outbox, here = session.outbox, session.outbox.destination()
    outbox.drain([], 0, saves=lambda save: save.header.version.step == wanted.step)
    journals = [
        path
        for path, to in destinations(outbox.spool, None).items()
        if (not to.trial or to.tree_name == wanted.name)
        and to.workspace == here.workspace
        and to.is_for_store(here.store_id, here.address)
    ]
    if spooled := newest_checkpoint(journals, wanted.name, wanted.step):
        with suppress(NotFound, Unavailable):
            stored = session.trees.GetVersion(pb.GetVersionRequest(ref=str(wanted))).version
            return spooled if spooled.header.version.save_time > stored.save_time else None
    return spooled
