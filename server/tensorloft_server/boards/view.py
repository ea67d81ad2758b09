"""What one board may show: its trials, under the names that TensorBoard lists them by."""

from collections.abc import Iterable, Sequence

from tensorloft_server.boards.records import Board
from tensorloft_server.runs.series.source import Selection, SeriesSource
from tensorloft_server.runs.service import Trial


class View:
    """The trials and the sources of series that one board may read, and whether weights too."""

    def __init__(
        self, board: Board, trials: Sequence[Trial], sources: Sequence[SeriesSource], weights: bool
    ) -> None:
        self.board = board
        self.trials = trials
        self.sources = sources
        self.weights = weights
        self.trial_ids = [trial.id for trial in trials]
        self.run_names = _run_names(board, trials)

    def select(
        self, plugin: str, runs: Iterable[str] | None, tags: Iterable[str] | None
    ) -> Selection:
        """None selects all. Names that this board lacks, or that nothing can have, select none."""
        names = None if runs is None else set(runs)
        chosen = [key for key, name in self.run_names.items() if names is None or name in names]
        return Selection(
            [] if "\0" in plugin else chosen,
            plugin,
            None if tags is None else [tag for tag in tags if "\0" not in tag],
        )


def _run_names(board: Board, trials: Sequence[Trial]) -> dict[int, str]:
    """Name runs as `--logdir` would: for one experiment's folder, or for a folder of several."""
    several = len({*board.experiment_ids, *(trial.experiment_id for trial in trials)}) > 1
    owners: dict[str, int] = {}
    for trial in trials:
        name = trial.name
        if several:
            name = trial.experiment_name + ("" if name == "." else f"/{name}")
        while name in owners:  # Trial "b/c" of "a", and trial "c" of "a/b".
            name += f" ({trial.id})"
        owners[name] = trial.id
    return {trial_id: name for name, trial_id in owners.items()}
