"""Client of a Tensorloft server: checkpoints, curves and TensorBoards behind one connection.

The public names are those in `__all__`, in `tensorloft.programs` and under `tensorloft.proto`.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from tensorloft._core.errors import (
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
from tensorloft._core.exit_status import make_exit_raise_an_instance as _prepare_exit
from tensorloft._core.version import VERSION as _VERSION

__version__ = _VERSION
_prepare_exit()

# Imported on first use, so that `tensorloft --help` does not wait for NumPy and gRPC.
_HOMES = {
    "Access": "_api.access",
    "AliasChange": "_api.aliases",
    "Attempt": "_api.run_records",
    "Batch": "_api.program_calls",
    "Boards": "_api.boards",
    "Collected": "_api.admin",
    "Compacted": "_api.admin",
    "Computation": "_api.analysis",
    "DLPackTensor": "_values.tensors.dlpack",
    "Damage": "_api.admin",
    "DiskUsage": "_api.admin",
    "Experiment": "_api.run_records",
    "Finding": "_values.findings",
    "Follower": "_api.following",
    "GgufHeader": "_formats.gguf_header",
    "HostCallback": "_values.manifests.callbacks",
    "Image": "_api.logged_images",
    "LazyTensor": "_api.lazy_tensor",
    "LeafDiff": "_values.statistics",
    "Leftover": "_api.uploading",
    "Loft": "_api.loft",
    "LoggedHistogram": "_api.run_records",
    "LoggedImage": "_api.run_records",
    "LoggedTable": "_api.run_records",
    "LoggedText": "_api.run_records",
    "PerRank": "_values.manifests.per_rank",
    "Repaired": "_api.admin",
    "RunDifference": "_values.findings",
    "ScalarSummary": "_api.run_records",
    "Scalars": "_api.run_records",
    "SeriesInfo": "_api.run_records",
    "Shard": "_values.tensors.shards",
    "Shards": "_values.tensors.shards",
    "SystemCurve": "_api.records",
    "TensorInfo": "_values.manifests.decode",
    "TensorRow": "_values.table",
    "TensorStats": "_values.statistics",
    "TensorTable": "_formats.table",
    "TrashEntry": "_api.trash",
    "Trial": "_api.trial",
    "TrialInfo": "_api.run_records",
    "TrialSummary": "_api.run_records",
    "Usage": "_api.admin",
    "UsageRow": "_api.admin",
    "Version": "_values.versions",
    "Watch": "_api.watching",
    "Webhook": "_api.webhooks",
    "Webhooks": "_api.webhooks",
    "connect": "_api.loft",
    "mode_of": "_core.metric_names",
}

if TYPE_CHECKING:
    from tensorloft._api.access import Access
    from tensorloft._api.admin import (
        Collected,
        Compacted,
        Damage,
        DiskUsage,
        Repaired,
        Usage,
        UsageRow,
    )
    from tensorloft._api.aliases import AliasChange
    from tensorloft._api.analysis import Computation
    from tensorloft._api.boards import Boards
    from tensorloft._api.following import Follower
    from tensorloft._api.lazy_tensor import LazyTensor
    from tensorloft._api.loft import Loft, connect
    from tensorloft._api.logged_images import Image
    from tensorloft._api.program_calls import Batch
    from tensorloft._api.records import SystemCurve
    from tensorloft._api.run_records import (
        Attempt,
        Experiment,
        LoggedHistogram,
        LoggedImage,
        LoggedTable,
        LoggedText,
        Scalars,
        ScalarSummary,
        SeriesInfo,
        TrialInfo,
        TrialSummary,
    )
    from tensorloft._api.trash import TrashEntry
    from tensorloft._api.trial import Trial
    from tensorloft._api.uploading import Leftover
    from tensorloft._api.watching import Watch
    from tensorloft._api.webhooks import Webhook, Webhooks
    from tensorloft._core.metric_names import mode_of
    from tensorloft._formats.gguf_header import GgufHeader
    from tensorloft._formats.table import TensorTable
    from tensorloft._values.findings import Finding, RunDifference
    from tensorloft._values.manifests.callbacks import HostCallback
    from tensorloft._values.manifests.decode import TensorInfo
    from tensorloft._values.manifests.per_rank import PerRank
    from tensorloft._values.statistics import LeafDiff, TensorStats
    from tensorloft._values.table import TensorRow
    from tensorloft._values.tensors.dlpack import DLPackTensor
    from tensorloft._values.tensors.shards import Shard, Shards
    from tensorloft._values.versions import Version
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
    "AliasChange",
    "AlreadyExists",
    "Attempt",
    "Batch",
    "Boards",
    "Collected",
    "Compacted",
    "Computation",
    "Conflict",
    "CorruptData",
    "DLPackTensor",
    "Damage",
    "DeadlineExceeded",
    "DiskUsage",
    "Experiment",
    "Finding",
    "Follower",
    "GgufHeader",
    "HostCallback",
    "Image",
    "InternalError",
    "InvalidInput",
    "LazyTensor",
    "LeafDiff",
    "Leftover",
    "LimitExceeded",
    "Loft",
    "LoggedHistogram",
    "LoggedImage",
    "LoggedTable",
    "LoggedText",
    "NotFound",
    "PerRank",
    "PermissionDenied",
    "ProgramError",
    "QuotaExceeded",
    "Repaired",
    "RunDifference",
    "ScalarSummary",
    "Scalars",
    "SeriesInfo",
    "Shard",
    "Shards",
    "StorageFull",
    "SystemCurve",
    "TensorInfo",
    "TensorRow",
    "TensorStats",
    "TensorTable",
    "TensorloftError",
    "TrashEntry",
    "Trial",
    "TrialInfo",
    "TrialSummary",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "UsageRow",
    "Version",
    "Watch",
    "Webhook",
    "Webhooks",
    "connect",
    "mode_of",
]
