"""The limits that client and server both enforce, before they allocate."""

import unicodedata
from dataclasses import dataclass
from typing import Final

from tensorloft._errors import InvalidInput, LimitExceeded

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
LOGGED_VALUE_BYTES: Final = Limit("bytes of one logged image, text or histogram", 12 * MIB)
HPARAMS_BYTES: Final = Limit("bytes of a trial's hyperparameters", MIB)
PROGRAM_OPS: Final = Limit("ops in a program", 10_000)
BOARD_SOURCES: Final = Limit("experiments and trials that one board names", 1000)
BOARD_FILTER_VALUES: Final = Limit("values in the filters of a list of boards", 1000)
REQUEST_BYTES: Final = Limit("bytes of one gRPC request message", 16 * MIB)

LIMITS: Final = tuple(value for value in list(globals().values()) if isinstance(value, Limit))


def utf8(text: str, subject: str) -> bytes:
    """Encode `text`, or raise `InvalidInput` if it is no string or has a lone surrogate."""
    if not isinstance(text, str):
        raise InvalidInput(f"{subject} must be a string, not {type(text).__name__}")
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{subject} {text[:80]!a} is not valid Unicode; rename it") from None


def check_name(name: str, noun: str) -> str:
    """Return `name` if it can name a `noun` ("tree", "trial"), or raise `InvalidInput`."""
    NAME_BYTES.check(len(utf8(name, f"the {noun} name")), f"the {noun} name {name[:40]!r}...")
    if not name.strip():
        raise InvalidInput(f"the {noun} name is empty; give one")
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise InvalidInput(f"the {noun} name {name!r} has a control character; remove it")
    return name
