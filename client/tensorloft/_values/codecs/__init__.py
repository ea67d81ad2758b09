"""Encodes one block of a content, alone or as a patch against the same block of another.

Every function is exact for any bytes, and may be called from many threads. Blocks are
independent, so a slice decodes only its own. Sparse patches are faster in batches, through
`patch_blocks`, `decode_blocks` and `changes_of_blocks`. `wire` describes the stored format.
"""

from tensorloft._values.codecs.decoding import (
    changes_of,
    changes_of_blocks,
    decode_block,
    decode_blocks,
    needs_base,
)
from tensorloft._values.codecs.encoding import (
    Layout,
    compress_block,
    layout_of,
    patch_block,
    patch_blocks,
)
from tensorloft._values.codecs.sparse import Changes
from tensorloft._values.codecs.wire import MAX_OVERHEAD_BYTES

__all__ = [
    "MAX_OVERHEAD_BYTES",
    "Changes",
    "Layout",
    "changes_of",
    "changes_of_blocks",
    "compress_block",
    "decode_block",
    "decode_blocks",
    "layout_of",
    "needs_base",
    "patch_block",
    "patch_blocks",
]
