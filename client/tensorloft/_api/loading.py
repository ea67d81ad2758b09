"""Loading trees, tensors and structure."""

from collections.abc import Iterator
from typing import Any

from tensorloft._api.lazy_tensor import LazyTensor
from tensorloft._api.session import Session
from tensorloft._transport.download import Download
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.structure.outline import Outline
from tensorloft._values.structure.paths import as_path
from tensorloft._values.structure.treedefs import LEAF
from tensorloft._values.versions import Version, ref_text
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto
from tensorloft.proto.v1 import trees_pb2 as pb
from tensorloft.proto.v1.manifest_pb2 import Leaf, Literal, Manifest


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
    download = Download(session.connection, session.lanes, ref_text(ref), as_path(path))
    return decode_tree(
        download.outline,
        download.fetch,
        like=like,
        framework=framework,
        trust_callbacks=trust_callbacks,
        dequantize=dequantize,
    )


def tensor(
    session: Session, ref: str | Version, path: Any = (), *, dequantize: bool = False
) -> LazyTensor:
    return LazyTensor(session.connection, session.lanes, ref_text(ref), as_path(path), dequantize)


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
    treedef = session.trees.GetTreeDef(pb.GetTreeDefRequest(ref=ref_text(ref))).treedef
    leaves = [Leaf(literal=Literal())] * sum(node.type == LEAF for node in treedef.nodes)
    Outline(Manifest(treedef=treedef, leaves=leaves))  # JAX crashes on a malformed one.
    return treedef


def open_version(session: Session, ref: str | Version, path: Any = ()) -> Download:
    return Download(session.connection, session.lanes, ref_text(ref), as_path(path))
