"""Client of a Tensorloft server: checkpoints, curves and TensorBoards behind one connection.

The public names are those in `__all__`, in `tensorloft.programs` and under `tensorloft.proto`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tensorloft._errors import (
    AlreadyExists,
    Conflict,
    CorruptData,
    DeadlineExceeded,
    InternalError,
    InvalidInput,
    LimitExceeded,
    NotFound,
    PermissionDenied,
    ProgramError,
    QuotaExceeded,
    StorageFull,
    TensorloftError,
    Unauthenticated,
    Unavailable,
)

__version__ = "0.1.0"

# Imported on first use, so that `tensorloft --help` does not wait for NumPy and gRPC.
_HOMES = {
    "Access": "_access.client",
    "Batch": "_questions.calls",
    "Boards": "_boards.client",
    "Computation": "_questions.answers",
    "DLPackTensor": "_tensors.dlpack",
    "Experiment": "_runs.records",
    "GgufHeader": "_formats.gguf_header",
    "HostCallback": "_trees.callbacks",
    "LazyTensor": "_trees.lazy",
    "LeafDiff": "_questions.answers",
    "Loft": "_loft",
    "Collected": "_admin.methods",
    "Damage": "_admin.methods",
    "Usage": "_admin.methods",
    "Version": "_trees.versions",
    "ScalarSummary": "_runs.records",
    "Scalars": "_runs.records",
    "SeriesInfo": "_runs.records",
    "Shard": "_tensors.shards",
    "TensorRow": "_formats.table",
    "TensorStats": "_questions.answers",
    "TensorTable": "_formats.table",
    "Trial": "_runs.trial",
    "TrialInfo": "_runs.records",
    "TrialSummary": "_runs.records",
    "connect": "_loft",
}

if TYPE_CHECKING:
    from tensorloft._access.client import Access
    from tensorloft._admin.methods import Collected, Damage, Usage
    from tensorloft._boards.client import Boards
    from tensorloft._formats.gguf_header import GgufHeader
    from tensorloft._formats.table import TensorRow, TensorTable
    from tensorloft._loft import Loft, connect
    from tensorloft._questions.answers import Computation, LeafDiff, TensorStats
    from tensorloft._questions.calls import Batch
    from tensorloft._runs.records import (
        Experiment,
        Scalars,
        ScalarSummary,
        SeriesInfo,
        TrialInfo,
        TrialSummary,
    )
    from tensorloft._runs.trial import Trial
    from tensorloft._tensors.dlpack import DLPackTensor
    from tensorloft._tensors.shards import Shard
    from tensorloft._trees.callbacks import HostCallback
    from tensorloft._trees.lazy import LazyTensor
    from tensorloft._trees.versions import Version
else:

    def __getattr__(name: str) -> object:
        if name in ("programs", "proto"):
            return _import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted([*__all__, "__version__", "programs", "proto"])


__all__ = [
    "Access",
    "AlreadyExists",
    "Batch",
    "Boards",
    "Collected",
    "Computation",
    "Conflict",
    "CorruptData",
    "DLPackTensor",
    "Damage",
    "DeadlineExceeded",
    "Experiment",
    "GgufHeader",
    "HostCallback",
    "InternalError",
    "InvalidInput",
    "LazyTensor",
    "LeafDiff",
    "LimitExceeded",
    "Loft",
    "NotFound",
    "PermissionDenied",
    "ProgramError",
    "QuotaExceeded",
    "ScalarSummary",
    "Scalars",
    "SeriesInfo",
    "Shard",
    "StorageFull",
    "TensorRow",
    "TensorStats",
    "TensorTable",
    "TensorloftError",
    "Trial",
    "TrialInfo",
    "TrialSummary",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "Version",
    "connect",
]
