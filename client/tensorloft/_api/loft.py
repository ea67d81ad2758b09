"""`connect`, and the object that it returns."""

import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, Self

from tensorloft._api import (
    admin,
    aliases,
    analysis,
    annotations,
    dataframes,
    files,
    loading,
    run_records,
    runs,
    trash,
    trees,
    uploading,
)
from tensorloft._api.admin import Collected, Damage, Usage
from tensorloft._api.aliases import AliasChange, Expected
from tensorloft._api.analysis import Computation
from tensorloft._api.lazy_tensor import LazyTensor
from tensorloft._api.logged_values import as_hparams
from tensorloft._api.options import read_options
from tensorloft._api.run_records import (
    Attempt,
    Experiment,
    LoggedHistogram,
    LoggedImage,
    LoggedTable,
    LoggedText,
    Scalars,
    SeriesInfo,
    TrialInfo,
    TrialSummary,
)
from tensorloft._api.saving import Save, describe_ranks
from tensorloft._api.session import Session
from tensorloft._api.trash import TrashEntry
from tensorloft._api.trial import Trial
from tensorloft._api.uploading import Leftover
from tensorloft._core.errors import TensorloftError
from tensorloft._core.names import check_name
from tensorloft._core.progress import Progress
from tensorloft._transport.outbox.exits import is_failure
from tensorloft._values.findings import RunDifference
from tensorloft._values.manifests.decode import describe_tree
from tensorloft._values.manifests.encode import encode_tree
from tensorloft._values.statistics import LeafDiff, TensorStats
from tensorloft._values.structure.paths import Path
from tensorloft._values.versions import Version, describe_version
from tensorloft.proto.jax.pytree_pb2 import PyTreeDefProto

if TYPE_CHECKING:
    from tensorloft._api.access import Access
    from tensorloft._api.boards import Boards
    from tensorloft._api.following import Follower
    from tensorloft._api.watching import Watch
    from tensorloft._api.webhooks import Webhooks
    from tensorloft._formats.table import TensorTable
    from tensorloft.programs import Function, Program


class Loft:
    """A client for one workspace of one server. Get it from `connect`.

    Threads may share a client, and it works in a forked child. It can be pickled, but the pickle
    has no token unless you passed `pickle_token=True` to `connect`.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def close(self) -> None:
        """Close the client's trials, finish the saves that are in progress, and disconnect.

        If the server stays unreachable for `retry_s`, the unsent data is left in the spool.

        Raises:
            Unavailable: A checkpoint could not be sent, and is left in the spool.
            TensorloftError: Sending points or a background save failed, and no earlier call has
                raised that error.
        """
        self._session.close()

    def upload(
        self, spool: str | os.PathLike[str] | None = None, *, force: bool = False
    ) -> list[Leftover]:
        """Send the data that ended processes left in a spool, and return the outcome for each.

        Args:
            spool: The spool's folder. The default is this client's spool.
            force: Also send data that was meant for another store or for a deleted trial, to the
                trial of the same name. Data for a workspace that is not found goes to this client's
                workspace.

        Raises:
            NotFound: The folder `spool` does not exist.
        """
        return uploading.upload(self._session, spool, force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # A loss is logged as well, so it need not hide why the program stopped.
        with suppress(*([TensorloftError] if is_failure(error) else [])):
            self.close()

    def __repr__(self) -> str:
        connection = self._session.connection
        workspace = f" {connection.workspace!r}" if connection.workspace else ""
        return f"<Loft {connection.address}{workspace}>"

    # Runs

    def trial(
        self,
        experiment: str,
        name: str | os.PathLike[str] | None = None,
        *,
        resume: str = "allow",
        hparams: Any = None,
        labels: str | Iterable[str] | None = None,
        note: str | None = None,
        capture: bool = True,
        patience_s: float | None = None,
    ) -> Trial:
        """Open a trial to log and save to. The trial and its experiment are created if needed.

        Data that the trial's earlier launches left in the spool is sent first. While the trial is
        open, SIGTERM ends the program as Ctrl-C does, unless the program has its own handler.

        Args:
            name: The trial's name. With None, a new trial is created under a generated name. With a
                `Path`, the trial is named after that folder, and a different folder with the same
                base name gets a different trial.
            resume: "allow" opens the trial or creates it, "never" only creates it, and "must" only
                opens it. "new" creates a trial under the first free name of `name`, `name-2`,
                `name-3` and so on.
            hparams: As for `Trial.log_hparams`.
            labels, note: As for `Trial.annotate`. If the previous launch passed the same values,
                the trial keeps any edit that has been made since.
            capture: Record stdout and stderr, system metrics, the command line and the git commit.
                `TENSORLOFT_CAPTURE=0` also turns this recording off.
            patience_s: How long this trial waits for an unreachable server, in `flush` and when the
                trial ends. None uses the connection's `retry_s`.

        Raises:
            AlreadyExists: The trial exists, and `resume` is "never".
            NotFound: The trial does not exist, and `resume` is "must".
            Unavailable: The server is unreachable, and has never been reached from this spool.
        """
        annotation = annotations.describe(labels, note, from_launch=True)
        hparams = None if hparams is None else as_hparams(hparams)
        launch = runs.open_trial(self._session, experiment, name, resume, capture, patience_s)
        trial = Trial(self, launch)
        if resume == "must" and launch.known.id:
            trial._go_on_from_last_step()
        trial._annotate(annotation)
        if hparams:
            trial.log_hparams(hparams)
        return trial

    def get_trial(self, experiment: str, name: str) -> Trial:
        """Open an existing trial for reading. Nothing is created, so a viewer may call this.

        Raises:
            NotFound: The trial does not exist.
        """
        return Trial(self, runs.get_trial(self._session, experiment, name))

    def trials(
        self,
        experiment: str | None = None,
        where: str | None = None,
        order_by: str | Iterable[str] | None = None,
        limit: int | None = None,
        *,
        tags: str | Iterable[str] = (),
    ) -> list[TrialSummary]:
        """Find trials, with their hyperparameters and each scalar's last, min and max values.

        Args:
            experiment: The experiment to search. None searches every experiment of the workspace.
            where: A condition, such as `"lr < 0.01 and state == 'finished'"`.
            order_by: What to sort by, such as `"min('val/loss')"`. The default is oldest first.
            limit: Return at most this many.
            tags: The scalars to summarise. The default is all.

        Raises:
            InvalidInput: An expression is invalid, or uses a name that none of the trials has
                (other than to compare it with None). The message gives the position.
        """
        return runs.search_trials(self._session, experiment, where, order_by, limit, tags)

    def trials_dataframe(
        self,
        experiment: str | None = None,
        where: str | None = None,
        order_by: str | Iterable[str] | None = None,
        limit: int | None = None,
        *,
        tags: str | Iterable[str] = (),
    ) -> Any:
        """Return what `trials` finds as a pandas DataFrame, with a row for each trial.

        After the trial's own fields, there is a column for each hyperparameter, and three for each
        scalar: its tag for the last value, `min('TAG')` and `max('TAG')`.
        """
        return dataframes.of_trials(self.trials(experiment, where, order_by, limit, tags=tags))

    def scalars_dataframe(
        self,
        experiment: str,
        trials: str | Iterable[str] = (),
        *,
        tags: str | Iterable[str] = (),
        samples: int | None = None,
    ) -> Any:
        """Return curves as a pandas DataFrame of `trial`, `tag`, `step`, `wall_time` and `value`.

        Args:
            trials, tags: The trials and tags to include. The default is all of them.
            samples: The maximum number of points in each curve, as for `scalars`.

        Raises:
            NotFound: One of `tags` is in none of the trials.
        """
        return dataframes.of_scalars(self._session, experiment, trials, tags, samples)

    def sync(
        self,
        logdir: str | os.PathLike[str],
        experiment: str | None = None,
        *,
        follow: bool = False,
        stop: threading.Event | None = None,
        notice: Callable[[str], object] | None = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Experiment:
        """Upload the parts of a log folder that the server lacks. Each run becomes a trial.

        Args:
            logdir: A folder of event files, a `wandb` or `mlruns` folder, or an `mlflow.db`.
            experiment: The experiment's name. For event files, the default is the folder's name, or
                the next free name if another folder has taken it. For W&B and MLflow the default is
                each run's project, and the last run's experiment is returned.
            follow: Keep sending new data, even across outages, until `stop` is set.
            notice: Called with a message for each damaged file, with the offset, and for each file
                that is not sent. The default logs a warning to the logger "tensorloft".
            progress: Called with the bytes done and the total bytes, for event files.

        Raises:
            NotFound: `logdir` has no logs. With `follow`, an empty folder is not an error, and
                `sync` waits for logs to appear.
        """
        return runs.sync(
            self._session,
            logdir,
            experiment,
            follow=follow,
            stop=stop,
            notice=notice,
            progress=progress,
        )

    def experiments(self) -> list[Experiment]:
        """Return the workspace's experiments with their trials, oldest first."""
        return runs.list_experiments(self._session)

    def experiment(self, name: str) -> Experiment:
        """Return the experiment called `name` with its trials, or raise `NotFound`."""
        return runs.get_experiment(self._session, name)

    def series(self, experiment: str, trial: str | None = None) -> list[SeriesInfo]:
        """List the tags that an experiment, or one of its trials, has logged."""
        return runs.list_series(self._session, experiment, trial)

    def scalars(
        self,
        experiment: str,
        trial: str,
        tag: str,
        raw: bool = False,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        samples: int | None = None,
        attempt: Attempt | int | None = None,
    ) -> Scalars:
        """Return one curve, sorted by step, without the points that a resumed run replaced.

        Args:
            raw: Return every point instead, in the order written.
            min_step, max_step: The range of steps to return. Both ends are included.
            samples: Return at most this many points. The sample keeps the first and the last point,
                the minimum and maximum of each interval, and NaN and infinities.
            attempt: Return only what this attempt logged, even if it has been abandoned.
        """
        return runs.read_scalars(
            self._session,
            experiment,
            trial,
            tag,
            raw,
            min_step=min_step,
            max_step=max_step,
            samples=samples,
            attempt=attempt,
        )

    def images(
        self,
        experiment: str,
        trial: str,
        tag: str,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        attempt: Attempt | int | None = None,
    ) -> list[LoggedImage]:
        """Return the images of one tag, by step. The arguments are those of `scalars`."""
        found = runs.read_media(
            self._session, experiment, trial, tag, "images", min_step, max_step, attempt
        )
        return list(map(run_records.decode_image, found))

    def texts(
        self,
        experiment: str,
        trial: str,
        tag: str,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        attempt: Attempt | int | None = None,
    ) -> list[LoggedText]:
        """Return the texts of one tag, by step. The arguments are those of `scalars`."""
        found = runs.read_media(
            self._session, experiment, trial, tag, "text", min_step, max_step, attempt
        )
        return list(map(run_records.decode_text, found))

    def tables(
        self,
        experiment: str,
        trial: str,
        tag: str,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        attempt: Attempt | int | None = None,
    ) -> list[LoggedTable]:
        """Return the tables of one tag, by step. The arguments are those of `scalars`."""
        found = runs.read_media(
            self._session, experiment, trial, tag, "tables", min_step, max_step, attempt
        )
        return list(map(run_records.decode_table, found))

    def histograms(
        self,
        experiment: str,
        trial: str,
        tag: str,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        attempt: Attempt | int | None = None,
    ) -> list[LoggedHistogram]:
        """Return the histograms of one tag, by step. The arguments are those of `scalars`."""
        found = runs.read_media(
            self._session, experiment, trial, tag, "histograms", min_step, max_step, attempt
        )
        return list(map(run_records.decode_histogram, found))

    def summary(self, experiment: str, tags: str | Iterable[str] = ()) -> list[TrialSummary]:
        """Return each trial's hyperparameters, and each scalar's last, min and max values.

        Args:
            tags: The scalars to summarise. The default is all.
        """
        return self.trials(check_name(experiment, "experiment"), tags=tags)

    def rename_experiment(self, name: str, new_name: str) -> Experiment:
        """Rename an experiment. Its id, boards and checkpoints stay as they are."""
        return runs.rename_experiment(self._session, name, new_name)

    def rename_trial(self, experiment: str, name: str, new_name: str) -> TrialInfo:
        """Rename a trial. Its id, boards and checkpoints stay as they are."""
        return runs.rename_trial(self._session, experiment, name, new_name)

    def delete_experiment(self, name: str, *, checkpoints: bool = False) -> None:
        """Move an experiment and all that its trials logged to the trash.

        Its checkpoints are kept as ordinary versions. With `checkpoints=True`, the checkpoints that
        have no alias go to the trash too, and `undelete` restores them with the experiment.
        """
        runs.delete_experiment(self._session, name, checkpoints)

    def delete_trial(self, experiment: str, name: str, *, checkpoints: bool = False) -> None:
        """Move a trial and all that it logged to the trash, as `delete_experiment` does."""
        runs.delete_trial(self._session, experiment, name, checkpoints)

    # Trees

    def save(
        self,
        name: str,
        tree: Any,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
        delta: bool = False,
    ) -> Version:
        """Store `tree` as the newest version of `name`, and return once that is durable.

        Readers see the whole version or none of it. Tensors that the workspace already has are not
        sent again.

        Args:
            metadata: Anything that JSON can hold.
            rank, world_size: Pass these when several processes save one version, each with its own
                shards. Every rank returns once the last rank has saved.
            save_id: Required with several ranks. All ranks pass the same string, which must differ
                from that of any other attempt to save this name and step. This keeps the shards of
                a crashed run out of the version.
            timeout_s: How long a rank waits for the others.
            first_rank_wins: Where ranks hold different values, as DDP's BatchNorm buffers do, keep
                the lowest rank's value instead of failing.
            delta: Send only what has changed since this client last saved `name` with `delta=True`.
                The client keeps a copy of the tensors to compare with. The result is an ordinary
                version.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The message gives its path.
            StorageFull: The server is out of disk space.
            QuotaExceeded: The workspace would exceed its quota.
        """
        new = describe_version(name, step, metadata)
        ranks = describe_ranks(rank, world_size, save_id, timeout_s, first_rank_wins)
        return Save(self._session, new, ranks, delta=delta).now(encode_tree(tree))

    def save_async(
        self,
        name: str,
        tree: Any,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        save_id: str | None = None,
        timeout_s: float = 600.0,
        first_rank_wins: bool = False,
        delta: bool = False,
    ) -> Future[Version]:
        """Copy the tree's values, and `save` them in the background, after any earlier saves.

        If two earlier copies are still in memory, the call first waits until one of them has been
        sent, or has been written to the spool during an outage.

        The future completes once the server has the version. Its `result()` raises any failure. If
        you have not checked the future, the next save, `flush` or `close` raises the error. A save
        that the server has no space for is kept in the spool, and is sent once there is space.
        """
        new = describe_version(name, step, metadata)
        ranks = describe_ranks(rank, world_size, save_id, timeout_s, first_rank_wins)
        return Save(self._session, new, ranks, delta=delta).of_tree_later(tree)

    def load(
        self,
        ref: str | Version,
        path: Any = (),
        like: Any = None,
        framework: str = "numpy",
        trust_callbacks: bool = False,
        *,
        dequantize: bool = False,
    ) -> Any:
        """Return a version's tree, as writable arrays that share memory with nothing else.

        Args:
            path: The keys and indices that lead to a subtree or leaf. Only that part is read.
            like: A tree of the same structure. The result gets its classes and shardings.
            framework: "numpy", "torch" or "jax".
            trust_callbacks: Unpickle `HostCallback` leaves, which runs their author's code.
            dequantize: Return quantised tensors as float32 and not as their raw blocks.

        Raises:
            NotFound: The version does not exist, or has nothing at `path`.
            CorruptData: A tensor is damaged. The message names it.
        """
        return loading.load(
            self._session, ref, path, like, framework, trust_callbacks, dequantize=dequantize
        )

    def tensor(self, ref: str | Version, path: Any = (), *, dequantize: bool = False) -> LazyTensor:
        """Return a `LazyTensor` for the tensor at `path`, without downloading its values.

        It keeps reading the version that `ref` names now, even after newer versions are saved.
        `dequantize` is as for `load`.
        """
        return loading.tensor(self._session, ref, path, dequantize=dequantize)

    def stream(
        self,
        ref: str | Version,
        framework: str = "numpy",
        *,
        path: Any = (),
        dequantize: bool = False,
    ) -> Iterator[tuple[str, Any]]:
        """Yield each tensor's flat name and array, in read order, as soon as it has arrived.

        With `path`, only that subtree is read, and the names are relative to it.
        """
        return loading.stream(self._session, ref, framework, path=path, dequantize=dequantize)

    def load_into(
        self, target: Any, ref: str | Version, path: Any = (), cast: bool = False
    ) -> Version:
        """Fill a module, a state dict or a tree of arrays in place, and return the version read.

        Nothing is changed until everything has been fetched and checked.

        Args:
            path: The subtree of the version that matches `target`.
            cast: Convert the values to the target's dtypes. Otherwise a different dtype is an
                error.

        Raises:
            InvalidInput: A key, shape or dtype does not match, or an array cannot be written.
        """
        from tensorloft._api.following import load_into

        return load_into(self._session, target, ref, path, cast)

    def watch(self, ref: str, *, after: int | Version | None = None) -> "Watch":
        """Yield each new version of a tree, or each version that `NAME@alias` is moved to.

        Every version that arrives after this call returns is delivered, even if the server
        restarts. The tree does not have to exist yet.

        Args:
            after: Begin with the versions after this version or number, instead of from now.
        """
        from tensorloft._api.watching import watch

        return watch(self._session, ref, after)

    def follow(
        self,
        ref: str,
        into: Any,
        *,
        path: Any = (),
        cast: bool = False,
        lock: AbstractContextManager[Any] | None = None,
    ) -> "Follower":
        """Return a `Follower` that updates `into` to a tree's newest version, or `NAME@alias`.

        Args:
            into, path, cast: As for `load_into`.
            lock: A lock that is held only while values change, so that a reader who takes the lock
                never sees a mix of two versions.
        """
        from tensorloft._api.following import Follower

        return Follower(self._session, ref, into, path, cast, lock)

    def outline(self, ref: str | Version, path: Any = ()) -> Any:
        """Return the tree as `load` would, but with a `TensorInfo` in place of each tensor.

        No tensor data is downloaded.
        """
        return describe_tree(loading.open_version(self._session, ref, path).outline)

    def treedef(self, ref: str | Version) -> PyTreeDefProto:
        """Return the version's structure. For any tree that JAX can serialise, it equals JAX's."""
        return loading.treedef(self._session, ref)

    def trees(self, prefix: str = "") -> list[Version]:
        """Return the newest version of each tree whose name begins with `prefix`, by name."""
        return trees.list_trees(self._session, prefix)

    def versions(self, name: str) -> list[Version]:
        """Return a tree's versions, oldest first, or raise `NotFound` if it has none."""
        return trees.list_versions(self._session, name)

    def version(self, ref: str | Version) -> Version:
        """Return the version that `ref` names now, or raise `NotFound`."""
        return trees.get_version(self._session, ref)

    def score(self, ref: str | Version, scores: Mapping[str, Any]) -> Version:
        """Add scores that were measured on a version's weights, and return the version.

        The scores are added to the version's `metrics`, replacing any of the same name. If the
        version is a checkpoint that is not abandoned, they also appear on its trial's curves at its
        step. Nothing else in the trial changes.
        """
        return trees.score(self._session, ref, scores)

    def alias(self, ref: str | Version, alias: str, *, expected: Expected = None) -> Version:
        """Point `NAME@alias` at the version `ref`, and return the version.

        An existing alias is moved. Retention never deletes a version that has an alias.

        Args:
            expected: Move the alias only if it now points at this version or number. Pass 0 to
                require that the alias does not exist yet.

        Raises:
            Conflict: The alias does not point at `expected`.
        """
        return aliases.set_alias(self._session, ref, alias, expected)

    def unalias(self, ref: str, *, expected: Expected = None) -> None:
        """Remove the alias `NAME@alias`, and keep its version. `expected` is as for `alias`."""
        aliases.delete_alias(self._session, ref, expected)

    def alias_history(self, ref: str) -> list[AliasChange]:
        """Return the changes to `NAME@alias`, or to every alias of `NAME`, oldest first."""
        return aliases.history(self._session, ref)

    def delete(
        self, ref: str | Version, all_versions: bool = False, *, permanent: bool = False
    ) -> int:
        """Move the version `NAME@N` to the trash, and return how many versions were deleted.

        Args:
            all_versions: Delete every version of the tree. `ref` is then the tree's name.
            permanent: Versions that you saved yourself are deleted without going to the trash.
        """
        return trees.delete(self._session, ref, all_versions, permanent)

    def prune(self, name: str, keep_last: int, *, permanent: bool = False) -> int:
        """Delete all but the `keep_last` newest versions of a tree, and return the count deleted.

        The versions are deleted as by `delete`, and `permanent` has the same meaning.
        """
        return trees.prune(self._session, name, keep_last, permanent)

    # The trash

    def trash(self, search: str = "") -> list[TrashEntry]:
        """Return the versions, trials and experiments that can be restored, the newest first.

        Each word of `search` must be part of an entry's name, its kind or the name of the user who
        deleted it.
        """
        return trash.entries(self._session, search)

    def undelete(self, target: str | Version | TrashEntry, *, name: str | None = None) -> int:
        """Restore from the trash, and return how many entries came back.

        Args:
            target: `NAME@N`, `EXPERIMENT/TRIAL`, `EXPERIMENT`, or an entry or its id. A name
                restores whatever was most recently deleted under that name, along with the versions
                that were most recently deleted from the tree of that name.
            name: A new name for the trial or the experiment.

        Raises:
            NotFound: The trash has nothing of that name.
            AlreadyExists: The name has been taken since the deletion. Pass another as `name`.
            Conflict: The trial's experiment is in the trash too.
            QuotaExceeded: The workspace would exceed its quota.
        """
        return trash.undelete(self._session, target, name)

    # Files

    def push(
        self,
        path: str | os.PathLike[str],
        name: str,
        *,
        step: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        progress: Callable[[int, int], None] | None = None,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        unless_stored: bool = False,
    ) -> Version:
        """Store a weights file, or every file of a folder, as a new version of the tree `name`.

        A safetensors, GGUF or `.npz` file becomes a flat dict, a `.npy` file becomes one array, and
        a PyTorch file becomes the tree that it holds. For a folder, the version's tree is the model
        in that folder.

        Args:
            path: A file, a shard index, any split of a GGUF model, or a folder.
            progress: Called with the bytes done and the total bytes.
            exclude: Patterns of files to skip, such as "*.pt" or "runs/". Hidden files are skipped
                too.
            notice: Called with a message for each file that is skipped. The default logs a warning
                to the logger "tensorloft".
            unless_stored: If a version of `name` already has exactly this content, return that
                version instead of adding a new one.

        Raises:
            NotFound: There is nothing at `path`.
            InvalidInput: The weights are damaged, incomplete or a Git LFS pointer, or `path` is an
                unsafe pickle.
        """
        new = describe_version(name, step, metadata)
        save = Save(self._session, new, unless_stored=unless_stored)
        return files.Push(path, exclude, notice).now(save, progress)

    def import_run(
        self,
        folder: str | os.PathLike[str],
        experiment: str,
        trial: str,
        *,
        exclude: str | Iterable[str] = (),
        notice: Callable[[str], object] | None = None,
        progress: Progress | None = None,
    ) -> list[Version]:
        """Push each `checkpoint-N` or `N` subfolder as a trial's checkpoint at step N.

        The curves of a Hugging Face Trainer are imported too. Only checkpoints that are newer than
        the trial's newest are added, and their versions are returned. `exclude`, `notice` and
        `progress` are as for `push`.

        Raises:
            AlreadyExists: The trial has different files at one of these steps.
        """
        from tensorloft._api.importing import import_run

        def open_trial() -> Trial:
            opening = self._session, experiment, trial, "allow", True, None
            return Trial(self, runs.open_trial(*opening, is_the_run=False))

        return import_run(self._session, folder, open_trial, exclude, notice, progress)

    def pull(
        self,
        ref: str | Version,
        file: str | os.PathLike[str],
        *,
        path: object = (),
        shard_bytes: int | None = None,
        dequantize: bool = False,
        progress: Callable[[int, int], None] | None = None,
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
    ) -> list[pathlib.Path]:
        """Download a version as a weights file or a folder, and return the files written.

        Tensors are named by their paths, joined by ".". No new file appears, and no old file is
        touched, until every byte has been verified and is on disk.

        Args:
            file: A file name that ends in `.safetensors`, `.gguf`, `.npz` or `.npy`, or a folder. A
                folder receives every file of a pushed folder, or else the shards or splits that the
                model was pushed as.
            path: Write only this part of the tree.
            shard_bytes: Split a safetensors or GGUF model into files of at most this much data.
            dequantize: Write quantised tensors as float32.
            progress: Called with the bytes done and the total bytes.
            include: Write only the files of a folder that match these patterns, such as "*.json".
            exclude: Patterns of the files to leave out.

        Raises:
            InvalidInput: The format cannot hold one of the leaves, or two would share a name.
            StorageFull: The local disk is full.
        """
        return files.pull(
            self._session,
            ref,
            file,
            path=path,
            shard_bytes=shard_bytes,
            dequantize=dequantize,
            progress=progress,
            include=include,
            exclude=exclude,
        )

    def publish(
        self,
        ref: str | Version,
        name: str,
        *,
        path: object = (),
        files: str | os.PathLike[str] | Version | None = None,
        shard_bytes: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        notice: Callable[[str], object] | None = None,
    ) -> Version:
        """Make a model folder of a version's tensors, as a new version of the tree `name`.

        No tensor is copied. The prefixes that `torch.compile`, DDP and FSDP add to keys are
        dropped. The new version has the step and the metrics of `ref`, and its `inputs` lists the
        versions that it was made from.

        Args:
            path: The part of the tree that is the model: a path, or a prefix of its dotted names.
            files: A folder or a ref that supplies the other files, such as the config. All its
                files are taken except weights and training state. The default is `ref` itself.
            shard_bytes: The maximum size of the data in one safetensors file. The default is 5 GB.
            metadata: Added to the metadata of `ref`.
            notice: Called with a message for anything that is left out. The default logs a warning
                to the logger "tensorloft".

        Raises:
            NotFound: There is no tensor at `path`, or `files` names nothing.
            InvalidInput: `path` includes an optimizer's state, or a dtype that safetensors lacks,
                or `name` is a trial's tree.
        """
        from tensorloft._api.publishing import publish

        return publish(self._session, ref, name, path, files, shard_bytes, metadata, notice)

    def files(self, ref: str | Version) -> dict[str, int]:
        """Return each file's size by relative path. Empty if the version is not a folder."""
        return files.list_files(self._session, ref)

    def table(self, ref: str | Version) -> "TensorTable":
        """Return the names, dims and types of a version's tensors, without downloading them."""
        return files.table(self._session, ref)

    def file_metadata(self, ref: str | Version) -> Mapping[str, Any]:
        """Return the metadata of the safetensors or GGUF file that a version was pushed from."""
        return files.file_metadata(self._session, ref)

    # Analysis

    def stats(self, ref: str | Version, path: object = ()) -> dict[Path, TensorStats]:
        """Return the statistics of each tensor of a version, or of those at or under `path`."""
        return analysis.stats(self._session, ref, path)

    def diff(
        self,
        ref_a: str | Version,
        ref_b: str | Version,
        path: object = (),
        limit: int | None = None,
    ) -> dict[Path, LeafDiff]:
        """Return the leaves and files that differ, with the model's largest changes first.

        Args:
            path: Compare only what is at or under these keys, or under this prefix of a dotted
                name.
            limit: Return at most this many.

        Raises:
            NotFound: Neither version has anything at `path`.
        """
        return analysis.diff(self._session, ref_a, ref_b, path, limit)

    def first_difference(self, run_a: str | Trial, run_b: str | Trial) -> RunDifference | None:
        """Return the first checkpoint at which two runs' tensors differ, or None if all match.

        A run is a trial, its "experiment/trial", or the name of any tree whose versions have steps.

        Raises:
            NotFound: The runs have no checkpoint at the same step.
        """
        names = []
        for run in run_a, run_b:
            if isinstance(run, Trial):
                run.latest()  # It waits for the trial's background saves.
            names.append(run.tree_name if isinstance(run, Trial) else run)
        return analysis.first_difference(self._session, *names)

    def compute(
        self,
        function_or_expression: "Callable[..., Any] | str | Program | Function",
        inputs: Mapping[str, Any],
        save_as: str | None = None,
        map_leaves: bool = False,
    ) -> Computation:
        """Run a function on the server, on stored trees. Only the tensors that it uses are read.

        Args:
            function_or_expression: Plain Python and NumPy, which the client compiles. See
                docs/programs.md.
            inputs: The arguments, by parameter name. Each is a ref or `Version`, a number or small
                array, a list of these, or a `Batch` of any of them. Several batches must have the
                same length, and are iterated together.
            save_as: Save the result as the next version of this tree, instead of returning it.
            map_leaves: Call the function on each tensor of the trees, and return a tree of the
                results. Leaves that are not tensors are copied from the first tree.

        Raises:
            ProgramError: The function cannot be compiled, failed, or exceeded a limit of the
                server.
        """
        return analysis.compute(self._session, function_or_expression, inputs, save_as, map_leaves)

    # Boards, access and administration

    @property
    def boards(self) -> "Boards":
        """Launches, finds and ends this workspace's TensorBoards."""
        from tensorloft._api.boards import Boards

        return Boards(self._session.connection)

    @property
    def access(self) -> "Access":
        """Manages users, tokens and workspaces."""
        from tensorloft._api.access import Access

        return Access(self._session.connection)

    @property
    def webhooks(self) -> "Webhooks":
        """Manages the webhooks that report events, such as a failed trial. For server admins."""
        from tensorloft._api.webhooks import Webhooks

        return Webhooks(self._session.connection)

    def usage(self) -> list[Usage]:
        """Return the storage that this workspace uses. A server admin gets every workspace."""
        return admin.usage(self._session)

    def usage_by(self, by: str) -> list[admin.UsageRow]:
        """Return the storage used by each "user", "experiment" or "tree", the largest first."""
        return admin.usage_by(self._session, by)

    def disk_usage(self) -> admin.DiskUsage:
        """Return the server's database size and free disk space. For server admins."""
        return admin.disk_usage(self._session)

    def compact(
        self, name: str | None = None, *, progress: Progress | None = None
    ) -> admin.Compacted:
        """Compress the history of a tree, or of every tree, now. Every version still loads.

        The newest version, and versions with an alias, stay uncompressed.
        """
        return admin.compact(self._session, name, progress)

    def gc(self, *, empty_trash: bool = False) -> Collected:
        """Collect garbage now, to free unused storage. For server admins.

        With `empty_trash=True`, the trash of every workspace is permanently deleted first.
        """
        return admin.gc(self._session, empty_trash)

    def fsck(
        self, deep: bool = False, *, trash: bool = False, progress: Progress | None = None
    ) -> list[Damage]:
        """Check the whole store, and return what is damaged. For server admins.

        The quick check finds blobs that are missing or truncated. With `deep=True`, every byte is
        read. Damage to deleted data is reported only with `trash=True`.
        """
        return admin.fsck(self._session, deep, trash=trash, progress=progress)

    def repair(
        self,
        backup: str | os.PathLike[str],
        *,
        trash: bool = False,
        progress: Progress | None = None,
    ) -> admin.Repaired:
        """Check every byte, and replace damaged pieces from a backup. For server admins.

        `backup` is a folder on this machine. It can be of any age, and is only read. The trash is
        repaired too, but damage that remains in the trash is reported only with `trash=True`.
        """
        from tensorloft._api.repair import repair

        return repair(self._session, backup, trash, progress)

    def backup(self, folder: str | os.PathLike[str], *, progress: Progress | None = None) -> int:
        """Copy a consistent snapshot of the whole store into a local folder. For server admins.

        An earlier backup in that folder is brought up to date, and stays usable until the new
        backup is complete. Returns the number of bytes that were copied.

        Raises:
            CorruptData: The backup is complete, but the store was already damaged.
        """
        return admin.backup(self._session, folder, progress=progress)


def connect(
    address: str | Sequence[str] | None = None,
    token: str | None = None,
    workspace: str | int | None = None,
    lane: str = "auto",
    *,
    ca_file: str | os.PathLike[str] | None = None,
    tls_name: str | None = None,
    retry_s: float | None = None,
    spool: str | os.PathLike[str] | None = None,
    spool_size: int | str | None = None,
    offline: bool = False,
    pickle_token: bool = False,
) -> Loft:
    """Return a client. Nothing is sent until its first call.

    Args:
        address: `host:port`, or `grpcs://host:port` for TLS. To fail over between replicas, pass
            several addresses, as a list or separated by commas. The default is
            `TENSORLOFT_ADDRESS`, then a saved login, then the server that runs on the default data
            folder.
        token: The default is `TENSORLOFT_TOKEN`, then the token saved for that address.
        workspace: A name or id. The default is `TENSORLOFT_WORKSPACE`, then workspace 1.
        lane: How tensor data is transferred: "grpc", "http", "local", or "auto" for the fastest of
            these that works.
        ca_file: PEM certificates to trust instead of the system's; implies TLS. The default is
            `TENSORLOFT_CA_FILE`.
        tls_name: The name to expect on the certificate, where the address is a tunnel or an IP
            address; implies TLS. The default is `TENSORLOFT_TLS_NAME`.
        retry_s: How long to wait for a server that is unreachable or busy: in a call, in `flush`,
            and at the end of a trial or the program. With None, an ordinary call waits 2 seconds.
            The other waits, and a trial's `save`, last 30 seconds. Those for a background
            checkpoint at the end of a job, and for one to resume from, last 300.
        spool: The folder that keeps data until the server has acknowledged it. The default is
            `TENSORLOFT_SPOOL`, then a folder in the user's state folder.
        spool_size: The spool's size limit, in bytes or as text such as "200GB". The default is
            `TENSORLOFT_SPOOL_SIZE`, then 50 GB.
        offline: Use no server: log and save to the spool, for `tensorloft upload`.
            `TENSORLOFT_OFFLINE=1` does the same.
        pickle_token: Include the token when this client or one of its trials is pickled. Otherwise
            the process that unpickles it looks for a token as `connect` does.

    Raises:
        Unavailable: No address is given, and no server runs on this machine.
    """
    options = read_options(
        address,
        token,
        workspace,
        lane,
        ca_file,
        tls_name,
        retry_s,
        spool,
        spool_size,
        offline,
        pickle_token,
    )
    return Loft(Session(options))
