"""A version's tensors in the order that a model reads them, each as soon as it is here."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Final

from tensorloft._core.batches import size_batches
from tensorloft._core.limits import MIB
from tensorloft._transport.background import in_thread
from tensorloft._transport.download import Download
from tensorloft._values.manifests.sources import LeafSelection
from tensorloft._values.table import table_leaves, table_of
from tensorloft._values.tensors.dtypes import dtype_named
from tensorloft._values.tensors.frameworks import conversion

_BATCH_BYTES: Final = 8 * MIB


def stream_tensors(
    download: Download, framework: str, dequantize: bool
) -> Iterator[tuple[str, Any]]:
    """Check now that every tensor can be delivered, and fetch nothing until the first is asked for.

    One batch is then fetched while the caller works on the one before.
    """
    table, leaves = table_of(download.outline), table_leaves(download.outline)
    conversions = [
        conversion(dtype_named(row.dtype), row.shape, framework, dequantize)
        for row in table.tensors
    ]
    order = table.read_order()
    sizes = [download.size_bytes(leaves[row]) for row in order]
    groups = [order[:1], *size_batches(order[1:], sizes[1:], _BATCH_BYTES)]
    fetches = [
        partial(download.fetch, [LeafSelection(leaves[row]) for row in rows]) for rows in groups
    ]

    def tensors() -> Iterator[tuple[str, Any]]:
        take = fetches[0]
        for number, rows in enumerate(groups, 1):
            arrived = take()
            if number < len(groups):
                take = partial(in_thread(fetches[number]).result)
            for row, data in zip(rows, arrived, strict=True):
                yield table.tensors[row].name, conversions[row].convert(data)

    return tensors()
