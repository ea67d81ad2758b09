"""A tracker for Accelerate. Importing this module also makes `log_with="tensorloft"` work."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from accelerate import PartialState
from accelerate.tracking import GeneralTracker, register_tracker_class

import tensorloft

__all__ = ["TensorloftTracker"]


class TensorloftTracker(GeneralTracker):  # type: ignore[misc]
    """An Accelerate tracker that sends `Accelerator.log` calls to a trial, from the main process.

    Pass the tracker to `register_for_checkpointing`, so that the launch continues the run when
    `load_state` restores it. A launch that first logs at step 0 or 1, or with no step, starts a new
    run. A declaration that you make on `trial` yourself takes precedence.

    Args:
        experiment: The experiment's name. With `log_with="tensorloft"`, it is the project name that
            you pass to `init_trackers`.
        trial, resume, labels, note: As for `Loft.trial`. With no name, each launch is a new trial.
        loft: The client to use. By default the tracker opens its own connection, which `finish`
            closes.
    """

    name = "tensorloft"
    requires_logging_directory = False

    def __init__(
        self,
        experiment: str,
        trial: str | os.PathLike[str] | None = None,
        *,
        resume: str = "allow",
        labels: Iterable[str] | None = None,
        note: str | None = None,
        loft: tensorloft.Loft | None = None,
    ) -> None:
        super().__init__()
        self._names = experiment, trial
        self._options: dict[str, Any] = {"resume": resume, "labels": labels, "note": note}
        self._loft = loft
        self._trial: tensorloft.Trial | None = None
        self._closing = ExitStack()
        self._has_logged = False

    @property
    def trial(self) -> tensorloft.Trial | None:
        """The trial, which is opened on first use. It is None on all but the main process."""
        if self._trial is None and PartialState().is_main_process:
            loft = self._loft or self._closing.enter_context(tensorloft.connect())
            self._trial = loft.trial(*self._names, **self._options)
            self._closing.enter_context(self._trial)
        return self._trial

    @property
    def tracker(self) -> tensorloft.Trial | None:
        """The trial, as `Accelerator.get_tracker(unwrap=True)` returns it."""
        return self.trial

    def start(self) -> None:
        """Open the trial."""
        _ = self.trial

    def store_init_configuration(self, values: Any) -> None:
        """Log the `config` of `init_trackers` as hyperparameters."""
        if trial := self.trial:
            trial.log_hparams(values)

    def log(self, values: Mapping[str, Any], step: int | None = None, **options: Any) -> None:
        """Log as `Trial.log` does."""
        if trial := self._declared(step):
            trial.log(values, step, **options)

    def log_images(
        self, values: Mapping[str, Any], step: int | None = None, **options: Any
    ) -> None:
        """Log an image or a batch under each tag, as `Trial.log_image` does."""
        if trial := self.trial:
            for tag, images in values.items():
                trial.log_image(tag, images, step, **options)

    def log_table(
        self,
        table_name: str,
        columns: list[str] | None = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log a table, with the arguments of Accelerate's tracker for W&B."""
        if trial := self.trial:
            rows = data if dataframe is None else dataframe
            trial.log_table(table_name, rows, step, columns=columns)

    def finish(self) -> None:
        """End the attempt, once everything has been sent or spooled."""
        self._closing.__exit__(*sys.exc_info())  # It may be called from a `finally` block.

    def state_dict(self) -> dict[str, int | None]:
        """Return the current step, for `save_state`."""
        return {"step": self._trial.step if self._trial else None}

    def load_state_dict(self, state: Mapping[str, int | None]) -> None:
        """Declare that the launch continues from the step of the state that is being loaded."""
        if (step := state["step"]) is None or not (trial := self.trial):
            return
        # After training, a state is loaded to evaluate it, which must not abandon what followed.
        if not self._has_logged and trial.declared in (None, "starts"):
            trial.mark_resumed(step=step)

    def _declared(self, step: int | None) -> tensorloft.Trial | None:
        trial = self.trial
        if trial and not self._has_logged:
            self._has_logged = True
            if trial.declared is None and (step is None or step <= 1):
                trial.mark_started()
        return trial


register_tracker_class(TensorloftTracker)
