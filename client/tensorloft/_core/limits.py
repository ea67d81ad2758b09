"""The limits that client and server both enforce, before they allocate."""

from dataclasses import dataclass
from typing import Final

from tensorloft._core.errors import LimitExceeded

KIB: Final = 1 << 10
MIB: Final = 1 << 20
GIB: Final = 1 << 30


@dataclass(frozen=True)
class Limit:
    what: str
    maximum: int

    def check(self, value: int, subject: str) -> None:
        """Raise `LimitExceeded`, naming `subject` and this limit, if `value` is past it."""
        if value > self.maximum:
            raise LimitExceeded(
                f"{subject} is past the limit on {self.what}: {value:,} where at most "
                f"{self.maximum:,} are allowed"
            )


TREE_NODES: Final = Limit("nodes in a tree", 1_000_000)
TREE_DEPTH: Final = Limit("levels in a tree", 200)
MANIFEST_BYTES: Final = Limit("bytes of a tree's structure and non-tensor leaves", 256 * MIB)
METADATA_BYTES: Final = Limit("bytes of a version's metadata", 64 * KIB)
TENSOR_RANK: Final = Limit("axes of a tensor", 32)
TENSOR_BYTES: Final = Limit("bytes of a tensor", 1024 * GIB)
RANKS: Final = Limit("processes that save one version", 65_536)
NAME_BYTES: Final = Limit("bytes of a name", 512)
KEY_BYTES: Final = Limit("bytes of a key or tag", 4 * KIB)
PASSWORD_BYTES: Final = Limit("bytes of a password", KIB)
HEADER_BYTES: Final = Limit("bytes of a safetensors or GGUF header", 100_000_000)
GGUF_VALUES: Final = Limit("keys and inner arrays in a GGUF header", 100_000)
EVENT_RECORD_BYTES: Final = Limit("bytes of an event record", 256 * MIB)
LOGGED_VALUE_BYTES: Final = Limit("bytes of one logged image, text, table or histogram", 12 * MIB)
HPARAMS_BYTES: Final = Limit("bytes of a trial's hyperparameters", MIB)
LABELS: Final = Limit("labels of a trial", 100)
NOTE_BYTES: Final = Limit("bytes of a trial's note", 16 * KIB)
PROGRAM_OPS: Final = Limit("ops in a program", 10_000)
BOARD_SOURCES: Final = Limit("experiments and trials that one board names", 1000)
BOARD_FILTER_VALUES: Final = Limit("values in the filters of a list of boards", 1000)
REQUEST_BYTES: Final = Limit("bytes of one gRPC request message", 16 * MIB)

LIMITS: Final = tuple(value for value in list(globals().values()) if isinstance(value, Limit))
