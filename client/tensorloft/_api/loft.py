"""`connect`, and the object that it returns."""

import os
import pathlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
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
from tensorloft._core.names import check_name
from tensorloft._core.progress import Progress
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
    """One workspace of one server, from `connect`. Threads may share it.

    It works in a forked child, and can be pickled, without its token unless `connect` was told to.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def close(self) -> None:
        """Close its trials, finish the saves that are under way, and disconnect.

        If the server stays away for `retry_s`, what it lacks is left in the spool.

        Raises:
            Unavailable: A checkpoint is among what is left there.
            TensorloftError: Points or a background save failed, and nobody has been told yet.
        """
        self._session.close()

    def upload(
        self, spool: str | os.PathLike[str] | None = None, *, force: bool = False
    ) -> list[Leftover]:
        """Send what processes that have ended left in a spool, and say what became of each.

        Args:
            spool: Its folder. The default is this client's.
            force: Also send, by name, what was meant for another store or for a deleted trial.
                What was meant for a workspace that is not found goes to this client's.
        """
        return uploading.upload(self._session, spool, force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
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
        """Open a trial to log and save to. It and its experiment are made on first use.

        What its earlier launches left in the spool is sent first. Until it is closed, SIGTERM ends
        the program as Ctrl-C does, unless the program has a handler of its own.

        Args:
            name: With None, the trial is new and gets a fresh name. A `Path` names it after that
                folder, and another folder with the same last name gets another trial.
            resume: "allow" opens it or makes it, "never" only makes it, and "must" only opens it.
                "new" makes the first of `name`, `name-2`, `name-3` and so on that is free.
            hparams: As for `Trial.log_hparams`.
            labels, note: As for `Trial.annotate`. If the previous launch gave the same, the trial
                keeps any edit that has been made since.
            capture: Record stdout and stderr, system metrics, the command line and the git commit.
                `TENSORLOFT_CAPTURE=0` also turns that off.
            patience_s: How long this trial waits for a server that is away, in `flush` and
                at its end. None leaves that to the connection's `retry_s`.

        Raises:
            AlreadyExists: It is there, and `resume` is "never".
            NotFound: It is not there, and `resume` is "must".
            Unavailable: The server is away, and has never been reached from this spool.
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
        """Return a trial for reading, or raise `NotFound`. It makes nothing, so a viewer may."""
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
        """Find trials, with their hyperparameters and the last, least and greatest of each scalar.

        Args:
            experiment: None is every experiment of the workspace.
            where: A condition, such as `"lr < 0.01 and state == 'finished'"`.
            order_by: What to sort by, such as `"min('val/loss')"`. The default is oldest first.
            limit: Return at most this many.
            tags: The scalars to summarise. The default is all.

        Raises:
            InvalidInput: An expression has a mistake, or a name that none of the trials has and
                that is not compared with None. The text gives its position.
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
            trials, tags: The default is all of them.
            samples: As for `scalars`, for each curve.

        Raises:
            NotFound: None of the trials has one of the tags.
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
        """Send what the server lacks of some logs. Each run becomes a trial.

        Args:
            logdir: A folder of event files, a `wandb` or `mlruns` folder, or an `mlflow.db`.
            experiment: Its name. For event files, the default is the folder's, or the next free
                one if another folder has that. For W&B and MLflow it is each run's project, and
                the last run's is returned.
            follow: Keep sending what is added, through outages, until `stop` is set.
            notice: Told of damage, with file and offset, and of files that are not sent. The
                default is a warning on the logger "tensorloft".
            progress: Called with the bytes done and the bytes in all, for event files.

        Raises:
            NotFound: There is nothing there to read. With `follow`, an empty folder is awaited.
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
        return runs.get_experiment(self._session, name)

    def series(self, experiment: str, trial: str | None = None) -> list[SeriesInfo]:
        """Return what an experiment, or one of its trials, has logged."""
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
        """Return one curve, sorted by step, without what a resumed run replaced.

        Args:
            raw: Return every point instead, in the order written.
            min_step, max_step: Both ends are included.
            samples: Return at most this many points. They have the first and the last, each
                stretch's least and greatest, NaN and infinities.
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
        """Return each trial's hyperparameters, and the last, least and greatest of its scalars.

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

        Its checkpoints stay, as plain versions. With `checkpoints`, those that have no alias go
        too, and `undelete` brings them back with the experiment.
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

        The version appears whole or not at all. Tensors that the workspace has are not sent.

        Args:
            metadata: Anything that JSON can hold.
            rank, world_size: For a version that several processes save, each its own shards. All
                of them return when the last has saved.
            save_id: Needed then: text that they share, and that no other attempt at this name and
                step has, so that the shards of a run that crashed are never mixed in.
            timeout_s: How long a rank waits for the others.
            first_rank_wins: Where ranks hold different values, as DDP's BatchNorm buffers do,
                take the lowest rank's instead of failing.
            delta: Send only what has changed since this client's last such save of `name`. The
                client then keeps a copy of the tensors. The version is an ordinary one.

        Raises:
            InvalidInput: A leaf or key cannot be stored. The text gives its path.
            StorageFull: The server has no room.
            QuotaExceeded: The workspace would be past its quota.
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

        With two copies in memory it first waits for one to be sent or, while the server is away,
        to be written to the spool. The future ends once the server has the version. A failure is
        raised by its `result()`, or else by the next save, `flush` or `close`. A save that the
        server has no room for is kept in the spool, and sent once it has.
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
            path: Keys and indices of a subtree or leaf, which alone is read.
            like: A tree of the same structure, whose classes and shardings the result takes.
            framework: "numpy", "torch" or "jax".
            trust_callbacks: Unpickle `HostCallback` leaves, which runs their author's code.
            dequantize: Return quantised tensors as float32 and not as their raw blocks.

        Raises:
            NotFound: The ref or the path names nothing.
            CorruptData: A tensor is damaged. The text names it.
        """
        return loading.load(
            self._session, ref, path, like, framework, trust_callbacks, dequantize=dequantize
        )

    def tensor(self, ref: str | Version, path: Any = (), *, dequantize: bool = False) -> LazyTensor:
        """Return one tensor without reading it. It stays with the version that `ref` names now."""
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

        With `path`, only that subtree is read, and the names begin inside it.
        """
        return loading.stream(self._session, ref, framework, path=path, dequantize=dequantize)

    def load_into(
        self, target: Any, ref: str | Version, path: Any = (), cast: bool = False
    ) -> Version:
        """Fill a module, a state dict or a tree of arrays in place, and return the version read.

        Nothing is changed until everything has been fetched and checked.

        Args:
            path: The subtree of the version that matches `target`.
            cast: Convert to the target's dtypes, where a difference would be an error.

        Raises:
            InvalidInput: A key, shape or dtype does not match, or an array cannot be written.
        """
        from tensorloft._api.following import load_into

        return load_into(self._session, target, ref, path, cast)

    def watch(self, ref: str, *, after: int | Version | None = None) -> "Watch":
        """Yield each new version of a tree, or for `NAME@alias` each that the alias moves to.

        None that comes after this call returns is missed, even if the server restarts. The tree
        need not exist yet.

        Args:
            after: Begin with those after this version or number, instead of from now.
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
        """Return what keeps `into` at the newest version of a tree, or at `NAME@alias`.

        Args:
            into, path, cast: As for `load_into`.
            lock: Held only while values change, so that a reader who takes it sees one version.
        """
        from tensorloft._api.following import Follower

        return Follower(self._session, ref, into, path, cast, lock)

    def outline(self, ref: str | Version, path: Any = ()) -> Any:
        """Return the tree as `load` would, but with a `TensorInfo` for each tensor, unread."""
        return describe_tree(loading.open_version(self._session, ref, path).outline)

    def treedef(self, ref: str | Version) -> PyTreeDefProto:
        """Return the version's structure: JAX's own bytes, for any tree that JAX can write."""
        return loading.treedef(self._session, ref)

    def trees(self, prefix: str = "") -> list[Version]:
        """Return the newest version of each tree whose name begins with `prefix`, by name."""
        return trees.list_trees(self._session, prefix)

    def versions(self, name: str) -> list[Version]:
        """Return a tree's versions, oldest first, or raise `NotFound` if it has none."""
        return trees.list_versions(self._session, name)

    def version(self, ref: str | Version) -> Version:
        """Return the version that `ref` names now."""
        return trees.get_version(self._session, ref)

    def score(self, ref: str | Version, scores: Mapping[str, Any]) -> Version:
        """Add scores that were measured on a version's weights, and return the version.

        They go in its `metrics`, replacing those of the same name. A checkpoint's also go on its
        trial's curves at its step. Nothing else of the trial changes.
        """
        return trees.score(self._session, ref, scores)

    def alias(self, ref: str | Version, alias: str, *, expected: Expected = None) -> Version:
        """Make `NAME@alias` name this version, wherever it pointed before, and return the version.

        Retention never deletes a version that has an alias.

        Args:
            expected: Move it only if it now names this version or number; 0, if it is new.

        Raises:
            Conflict: The alias is not where `expected` says.
        """
        return aliases.set_alias(self._session, ref, alias, expected)

    def unalias(self, ref: str, *, expected: Expected = None) -> None:
        """Remove the alias in `NAME@alias`, on the terms of `alias`. Its version stays."""
        aliases.delete_alias(self._session, ref, expected)

    def alias_history(self, ref: str) -> list[AliasChange]:
        """Return the changes to `NAME@alias`, or to every alias of `NAME`, oldest first."""
        return aliases.history(self._session, ref)

    def delete(
        self, ref: str | Version, all_versions: bool = False, *, permanent: bool = False
    ) -> int:
        """Move `name@N`, or with `all_versions` a bare name, to the trash. Returns how many went.

        With `permanent`, the versions that you saved yourself skip the trash.
        """
        return trees.delete(self._session, ref, all_versions, permanent)

    def prune(self, name: str, keep_last: int, *, permanent: bool = False) -> int:
        """Delete all but a tree's newest versions, as `delete` does, and return how many went."""
        return trees.prune(self._session, name, keep_last, permanent)

    # The trash

    def trash(self, search: str = "") -> list[TrashEntry]:
        """Return the versions, trials and experiments that can be restored, the newest first.

        Each word of `search` must be part of an entry's name, its kind or who deleted it.
        """
        return trash.entries(self._session, search)

    def undelete(self, target: str | Version | TrashEntry, *, name: str | None = None) -> int:
        """Restore from the trash, and return how many entries came back.

        Args:
            target: `NAME@N`, `EXPERIMENT/TRIAL`, `EXPERIMENT`, or an entry or its id. A name means
                what was last deleted under it, with the versions that were last deleted from the
                tree of that name.
            name: A new name for the trial or the experiment.

        Raises:
            NotFound: The trash has nothing of that name.
            AlreadyExists: The name has been taken since; give another.
            Conflict: The trial's experiment is in the trash too.
            QuotaExceeded: The workspace would be past its quota.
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

        safetensors, GGUF and `.npz` become a flat dict, `.npy` one array, and a PyTorch file the
        tree that it holds. A folder's tree is the model in it.

        Args:
            path: A file, a shard index, any split of a GGUF model, or a folder.
            progress: Called with the bytes done and the bytes in all.
            exclude: Patterns such as "*.pt" or "runs/", for what to skip besides hidden files.
            notice: Told of each file that is skipped. The default is a warning on the logger
                "tensorloft".
            unless_stored: If a version of `name` holds just this already, return that one.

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
        """Push each `checkpoint-N` or `N` in a folder as a trial's checkpoint at step N.

        A Hugging Face Trainer's curves come along. Only what is newer than the trial's newest
        checkpoint is added, and those versions are returned. The other arguments are `push`'s.

        Raises:
            AlreadyExists: The trial has other files at one of these steps.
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
        """Write any version to a weights file, or a pushed folder whole, and return the files.

        Tensors are named by their paths, joined by ".". Nothing appears, and no old file is
        touched, until every byte has been verified and is on disk.

        Args:
            file: Ends in `.safetensors`, `.gguf`, `.npz` or `.npy`. A folder gets every file of a
                pushed folder, or else the shards or splits that the model was pushed in.
            path: Write only this part of the tree.
            shard_bytes: Cut a safetensors or GGUF model into files of at most this much data.
            dequantize: Write quantised tensors as float32.
            progress: Called with the bytes done and the bytes in all.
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
        dropped. The new version has the step and the metrics of `ref`, and its origin in `inputs`.

        Args:
            path: The part of the tree that is the model: a path, or a prefix of its dotted names.
            files: A folder or a ref, from which every file is taken but weights and the state of
                training. The default is `ref` itself.
            shard_bytes: The most data in one safetensors file. The default is 5 GB.
            metadata: Added to that of `ref`.
            notice: Told of what is left out. The default is a warning on the logger "tensorloft".

        Raises:
            NotFound: There is no tensor at `path`, or `files` names nothing.
            InvalidInput: `path` includes an optimizer's state, or a dtype that safetensors lacks,
                or `name` is a trial's tree.
        """
        from tensorloft._api.publishing import publish

        return publish(self._session, ref, name, path, files, shard_bytes, metadata, notice)

    def files(self, ref: str | Version) -> dict[str, int]:
        """Return the size of each file of a folder by its relative path, or else nothing."""
        return files.list_files(self._session, ref)

    def table(self, ref: str | Version) -> "TensorTable":
        """Return the names, dims and types of a version's tensors, without moving their data."""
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
            path: Only what is at or under these keys, or this beginning of a dotted name.
            limit: Return at most this many.

        Raises:
            NotFound: Neither version has anything at `path`.
        """
        return analysis.diff(self._session, ref_a, ref_b, path, limit)

    def first_difference(self, run_a: str | Trial, run_b: str | Trial) -> RunDifference | None:
        """Return the first checkpoint at which two runs' tensors differ, or None if there is none.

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
        """Have the server run a function on stored trees. It reads only the tensors that are used.

        Args:
            function_or_expression: Plain Python and NumPy, compiled here; see docs/programs.md.
            inputs: By parameter name: a ref or `Version`, a number or small array, a list of
                those, or a `Batch` of any of them. Several batches advance together.
            save_as: Save the result as the next version of this tree, instead of returning it.
            map_leaves: Call the function on each tensor of the trees, and give a tree of the
                results. Other leaves are those of the first tree.

        Raises:
            ProgramError: It cannot be compiled, it failed, or it passed a limit of the server.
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
        """Manages the URLs that are told when a trial dies or an alias moves. For server admins."""
        from tensorloft._api.webhooks import Webhooks

        return Webhooks(self._session.connection)

    def usage(self) -> list[Usage]:
        """Return the space used by this workspace, or for a server admin by each."""
        return admin.usage(self._session)

    def usage_by(self, by: str) -> list[admin.UsageRow]:
        """Return the space of each "user", "experiment" or "tree", the largest first."""
        return admin.usage_by(self._session, by)

    def disk_usage(self) -> admin.DiskUsage:
        """Return the size of the server's database, and the room left. For server admins."""
        return admin.disk_usage(self._session)

    def compact(
        self, name: str | None = None, *, progress: Progress | None = None
    ) -> admin.Compacted:
        """Compress the history of a tree, or of every tree, now. Every version still loads.

        The newest version, and those with an alias, stay plain.
        """
        return admin.compact(self._session, name, progress)

    def gc(self, *, empty_trash: bool = False) -> Collected:
        """Give unused space back now. For server admins.

        With `empty_trash`, the trash of every workspace is first removed for good.
        """
        return admin.gc(self._session, empty_trash)

    def fsck(
        self, deep: bool = False, *, trash: bool = False, progress: Progress | None = None
    ) -> list[Damage]:
        """Check the whole store, and return what is damaged. For server admins.

        The quick check finds blobs that are missing or short. A `deep` one reads every byte.
        What has been deleted is named only with `trash`.
        """
        return admin.fsck(self._session, deep, trash=trash, progress=progress)

    def repair(
        self,
        backup: str | os.PathLike[str],
        *,
        trash: bool = False,
        progress: Progress | None = None,
    ) -> admin.Repaired:
        """Check every byte, and replace the damaged pieces that a backup has. For server admins.

        The backup is a folder on this machine, of any age, and is only read. The trash is mended
        too, and what stays damaged there is named only with `trash`.
        """
        from tensorloft._api.repair import repair

        return repair(self._session, backup, trash, progress)

    def backup(self, folder: str | os.PathLike[str], *, progress: Progress | None = None) -> int:
        """Copy the whole store, as it is at one instant, into a folder here. For server admins.

        An earlier backup in that folder is brought up to date, and stays whole until the new one
        is. Returns the bytes that were copied.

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
        address: `host:port`, or `grpcs://host:port` for TLS; several, as a list or with commas,
            are replicas to fail over between. The default is `TENSORLOFT_ADDRESS`, then a saved
            login, then the server that runs on the default data folder.
        token: The default is `TENSORLOFT_TOKEN`, then the token saved for that address.
        workspace: A name or id. The default is `TENSORLOFT_WORKSPACE`, then workspace 1.
        lane: How tensors' bytes arrive: "grpc", "http", "local", or "auto" for the fastest of
            them that works.
        ca_file: PEM certificates to trust instead of the system's; implies TLS. The default is
            `TENSORLOFT_CA_FILE`.
        tls_name: The name to expect on the certificate, where the address is a tunnel or an IP
            address; implies TLS. The default is `TENSORLOFT_TLS_NAME`.
        retry_s: How long to wait for a server that is down or busy: in a call, in `flush`, and at
            the end of a trial or the program. With None, a call waits 2 seconds and the others 30,
            or 300 where giving up could cost a checkpoint.
        spool: The folder that keeps what the server has not acknowledged. The default is
            `TENSORLOFT_SPOOL`, then one in the user's state folder.
        spool_size: Its limit, in bytes or as text such as "200GB". The default is
            `TENSORLOFT_SPOOL_SIZE`, then 50 GB.
        offline: Use no server: log and save to the spool, for `tensorloft upload`.
            `TENSORLOFT_OFFLINE=1` does the same.
        pickle_token: Put the token in a pickle of this client or of its trials. Otherwise the
            process that unpickles one finds its own, as `connect` does.

    Raises:
        Unavailable: No server is named, and none runs on this machine.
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
