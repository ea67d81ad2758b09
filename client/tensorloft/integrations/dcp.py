"""A writer and a reader for `torch.distributed.checkpoint`, which store real tensors."""

import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Final

from tensorloft import (
    Conflict,
    DeadlineExceeded,
    InvalidInput,
    Loft,
    NotFound,
    QuotaExceeded,
    Shard,
    StorageFull,
    TensorloftError,
    Trial,
    Unavailable,
    Version,
    connect,
)

try:
    import torch
    from torch import distributed
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.storage import WriteResult
except ImportError as error:
    raise ImportError(f"{__name__} needs PyTorch; install tensorloft[dcp] ({error})") from error

from tensorloft.integrations._dcp_items import NO_TENSORS, StoredItems, tree_to_save

__all__ = ["TensorloftReader", "TensorloftWriter"]

_TIMEOUT_S: Final = 600.0
_DROPS_METADATA_ERRORS: Final = torch.__version__ < "2.13"
"""Whether `dcp.load` may put a bare assertion in place of what `read_metadata` raises."""


class TensorloftWriter(dcp.StorageWriter):  # type: ignore[misc]
    """A writer that makes `dcp.save` or `dcp.async_save` store one version, atomically.

    Args:
        target: The name of a tree, or a `Trial`, which then needs a `step`.
        loft: The client to use if `target` is a name. By default each save connects as `connect()`
            does.
        world_size: With `use_collectives=False`, the number of ranks that save, if that is not
            every rank of the job.
        options: Keyword arguments for `Loft.save` or `Trial.save`, such as `metadata`, `metrics`
            and `keep_last`.
    """

    version: Version | None = None
    """The version that the last save created. It is not set if the save ran in another process."""

    def __init__(
        self,
        target: str | Trial,
        step: int | None = None,
        *,
        loft: Loft | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if isinstance(target, Trial):
            if step is None:
                raise InvalidInput("a trial's checkpoint needs a step; pass `step=` to the writer")
            target.__enter__()  # Begins its attempt, for a saving process to write to as well.
        elif unknown := options.keys() & {"metrics", "keep_last", "keep_best", "metric", "mode"}:
            raise InvalidInput(
                f"{min(unknown)} needs a trial; pass `loft.trial(...)` to the writer instead of a "
                "name"
            )
        self._target = target
        self._step = None if step is None else step.__index__()
        self._loft = loft
        self._world_size = world_size
        self._options = options

    def reset(self, checkpoint_id: Any = None) -> None:
        _refuse_checkpoint_id(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._rank = kwargs.get("rank", 0)
        self._uses_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        count = len(plans)
        if not self._uses_collectives and distributed.is_initialized():
            count = self._world_size or distributed.get_world_size()
        has_tensors = any(item.tensor_data for plan in plans for item in plan.items)
        no_tensors = count == len(plans) and not has_tensors  # Only if all the plans are known.
        return [dataclasses.replace(plan, storage_data=(count, no_tensors)) for plan in plans]

    def write_data(self, plan: Any, planner: Any) -> Any:
        count, no_tensors = plan.storage_data
        with _client(self._target, self._loft) as loft, self._among(count, loft) as options:
            if no_tensors:
                options["metadata"] = {**(self._options.get("metadata") or {}), NO_TENSORS: True}
            self.version = self._save(loft, tree_to_save(plan, planner), options)
        return _finished([WriteResult(item.index, _size_bytes(item), None) for item in plan.items])

    def finish(self, metadata: Any, results: Any) -> None:
        pass  # The server has published the version already, as the last rank's part arrived.

    def _save(self, loft: Loft, tree: Any, ranks: Mapping[str, Any]) -> Version:
        options = {**self._options, **ranks}
        if isinstance(self._target, Trial):
            assert self._step is not None
            return self._target.save(tree, self._step, **options)
        return loft.save(self._target, tree, self._step, **options)

    @contextmanager
    def _among(self, count: int, loft: Loft) -> Iterator[dict[str, Any]]:
        """Yield this rank's arguments for a save, and if that fails, make the others' fail too.

        Ranks agree through the job's store, since a plan may be cached or never leave its rank.
        """
        if count == 1:
            yield {}
            return
        store, target = distributed.group.WORLD.get_group_store(), self._target
        name = target if isinstance(target, str) else f"{target.experiment}/{target.name}"
        key = f"tensorloft/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{name}/{self._step}"
        number = store.add(f"{key}/saves-of-{distributed.get_rank()}", 1)
        save_id = store.compare_set(f"{key}/{number}", "", uuid.uuid4().hex).decode()
        ranks = {"rank": self._rank, "world_size": count, "save_id": save_id}
        ended = f"tensorloft/{save_id}/ended"
        try:
            try:
                yield ranks
            finally:
                store.add(ended, 1)
        except Exception as error:
            # The server itself tells the others of a lack of room.
            if not isinstance(error, DeadlineExceeded | QuotaExceeded | StorageFull):
                self._leave_gap(loft, ranks, lambda: store.add(ended, 0) < count)
            raise

    def _leave_gap(self, loft: Loft, ranks: dict[str, Any], is_awaited: Callable[[], bool]) -> None:
        """Offer a part that cannot be joined, so that no rank waits `timeout_s` for this one."""
        gap = {f"rank {self._rank} failed": Shard(torch.empty(0), (0,), (1,))}
        deadline = time.monotonic() + self._options.get("timeout_s", _TIMEOUT_S)
        with suppress(TensorloftError):
            while is_awaited() and time.monotonic() < deadline:
                with suppress(DeadlineExceeded):
                    self._save(loft, gap, ranks | {"timeout_s": 1})
                    return


def _size_bytes(item: Any) -> int:
    tensor = item.tensor_data
    return int(tensor.chunk.sizes.numel() * tensor.properties.dtype.itemsize) if tensor else 0


class TensorloftReader(dcp.StorageReader):  # type: ignore[misc]
    """A reader that makes `dcp.load` read one version. Each rank reads only the parts it needs.

    Args:
        source: A ref, a `Version` or a `Trial`. A ref or a version is only read. For a trial, its
            latest checkpoint is read, and the launch resumes from it, as with `Trial.resume`.
        version: With a trial, resume from this checkpoint instead of the latest. A checkpoint of
            another trial makes a fork.
        loft: The client to use if `source` is not a trial. By default each load connects as
            `connect()` does.
    """

    version: Version | None = None
    """The version that the last load read. Resume training from its `step`."""

    def __init__(
        self,
        source: str | Version | Trial,
        *,
        version: str | Version | None = None,
        loft: Loft | None = None,
    ) -> None:
        if version is not None and not isinstance(source, Trial):
            raise InvalidInput(
                "`version=` can only be used with a trial; otherwise put the version in the ref, "
                "as in 'name@3'"
            )
        self._source = source
        self._wanted = version if isinstance(source, Trial) else source
        self._loft = loft
        self._failure: TensorloftError | None = None

    def reset(self, checkpoint_id: Any = None) -> None:
        _refuse_checkpoint_id(checkpoint_id)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def read_metadata(self) -> Any:
        self._failure = None
        try:
            return self._open().metadata
        except TensorloftError as error:
            if not _DROPS_METADATA_ERRORS:
                raise
            self._failure = error
            return dcp.Metadata({})

    def _open(self) -> StoredItems:
        wanted = self._wanted
        if wanted is None and isinstance(self._source, Trial):
            try:
                wanted = self._source.latest()
            except Unavailable as error:
                raise Unavailable(
                    f"{error}; `trial.resume(like=state_dict)` also reads the spool"
                ) from None
            if wanted is None:
                self._source.mark_started()
        if wanted is None:
            raise NotFound(
                f"{self._source} has no checkpoint; check `trial.latest()` before you load"
            )
        with _client(self._source, self._loft) as loft:
            self._stored = StoredItems(loft, loft.version(wanted))
        return self._stored

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool) -> None:
        if self._failure:
            raise self._failure

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._stored.version)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        # Give all ranks one version, as another may have appeared while they were asking.
        newest = max((plan.storage_data for plan in plans), key=lambda each: each.number)
        return [dataclasses.replace(plan, storage_data=newest) for plan in plans]

    def read_data(self, plan: Any, planner: Any) -> Any:
        with _client(self._source, self._loft) as loft:
            stored = self._stored
            if plan.storage_data.ref != stored.version.ref:
                stored = StoredItems(loft, plan.storage_data)
                if stored.metadata != self._stored.metadata:
                    raise Conflict(
                        f"the ranks found {self._stored.version} and {stored.version}, whose keys "
                        "or shapes differ; load again, or name one of them"
                    )
            stored.read(loft, plan.items, planner)
        if isinstance(self._source, Trial):
            if self._wanted is None and stored.version.step is not None:
                self._source.mark_resumed(step=stored.version.step)  # This is no rollback.
            else:
                self._source.mark_resumed(stored.version)
        self.version = stored.version
        return _finished(None)


@contextmanager
def _client(target: object, given: Loft | None) -> Iterator[Loft]:
    if loft := target.loft if isinstance(target, Trial) else given:
        yield loft
    else:
        with connect() as loft:
            yield loft


def _refuse_checkpoint_id(checkpoint_id: object) -> None:
    if checkpoint_id:
        raise InvalidInput(
            f"checkpoint_id={checkpoint_id!r} would name a folder; leave it out, and pass the name "
            "and step to the writer or reader"
        )


def _finished(result: object) -> Any:
    future = torch.futures.Future()
    future.set_result(result)
    return future
