"""The rules of programs."""

from collections.abc import Callable, Generator, Iterator
from typing import Final, TypeAlias

from blake3 import blake3

from tensorloft._core.errors import NotFound, Unavailable
from tensorloft._values.findings import Finding, RunDifference
from tensorloft._values.statistics import LeafDiff, TensorStats
from tensorloft._values.structure.paths import Path
from tensorloft.proto.v1.programs_pb2 import RunProgramRequest
from tensorloft_server.access.caller import Caller, Role
from tensorloft_server.contents.service import Contents
from tensorloft_server.programs.differences import Differences
from tensorloft_server.programs.findings.service import Findings
from tensorloft_server.programs.running import Outcome, Run
from tensorloft_server.programs.sandboxes import Sandboxes
from tensorloft_server.programs.scans import Scans
from tensorloft_server.programs.series import CheckpointSeries
from tensorloft_server.runs.service import Runs
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.runtime.periodic import Periodic
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.versions import NewVersion, StoredVersion

IsWanted: TypeAlias = Callable[[], bool]
"""Says whether the caller is still waiting. Work ends soon after it turns false."""

_REAP_EVERY_S: Final = 15


def _always() -> bool:
    return True


class Programs:
    """Statistics, differences, findings and programs over stored versions.

    The generators block while they are iterated, and raise their errors then.
    """

    def __init__(self, runtime: Runtime, contents: Contents, runs: Runs, trees: Trees) -> None:
        self._runtime = runtime
        self._runs = runs
        self._trees = trees
        self._sandboxes = Sandboxes(runtime.settings)
        self._reaper = Periodic("sandbox-reaper", _REAP_EVERY_S, self._sandboxes.end_idle)
        self.findings = Findings(runtime, contents, runs, trees)
        self.source = CheckpointSeries(runtime.catalog, self.findings)

    def start(self) -> None:
        """Begin background work. Both listeners are up."""
        self._reaper.start()

    def stop(self) -> None:
        """End background work. Both listeners are down."""
        self._reaper.stop()
        self._sandboxes.end_idle(0)
        self.findings.stop()

    def stats(
        self, caller: Caller, ref: str, path: Path = (), wanted: IsWanted = _always
    ) -> Iterator[TensorStats]:
        version = self._trees.resolve(caller, ref)
        for where, tensor, found in self._scans(wanted).summaries(version, path):
            figures = found.min, found.max, found.mean, found.std, found.norm
            shape = tuple(tensor.shape[:])
            yield TensorStats(
                where, tensor.dtype, shape, *figures, found.nan_count, found.inf_count
            )

    def diff(
        self, caller: Caller, ref_a: str, ref_b: str, path: Path = (), wanted: IsWanted = _always
    ) -> list[LeafDiff]:
        """Return what differs at or under `path`, with the model's largest changes first."""
        a, b = self._trees.resolve(caller, ref_a), self._trees.resolve(caller, ref_b)
        return Differences(self._trees, self._scans(wanted), a, b).everything(path)

    def list_findings(
        self, caller: Caller, trial_id: int, wanted: IsWanted = _always
    ) -> list[Finding]:
        return self.findings.of_trial(caller, trial_id, self._checker(wanted))

    def first_difference(
        self, caller: Caller, name_a: str, name_b: str, wanted: IsWanted = _always
    ) -> RunDifference | None:
        return self.findings.first_difference(caller, name_a, name_b, self._checker(wanted))

    def last_finite(
        self, caller: Caller, trial_id: int, wanted: IsWanted = _always, attempt_key: str = ""
    ) -> StoredVersion:
        """Return the newest finite checkpoint on the trial's line, or else among the abandoned."""
        line = self._trees.line_of(caller, trial_id, attempt_key)
        on_line = {each.id for each in line}
        abandoned = [each for each in self._trees.of_trials([trial_id]) if each.id not in on_line]
        return self._find(caller, trial_id, (abandoned + line)[::-1], wanted, finite=True)

    def first_nonfinite(
        self, caller: Caller, trial_id: int, wanted: IsWanted = _always, attempt_key: str = ""
    ) -> StoredVersion:
        """Return the oldest checkpoint on the trial's line that has a NaN or an infinity."""
        line = self._trees.line_of(caller, trial_id, attempt_key)
        return self._find(caller, trial_id, line, wanted, finite=False)

    def run(
        self, caller: Caller, request: RunProgramRequest, wanted: IsWanted = _always
    ) -> Generator[bytes | Outcome, None, None]:
        """Yield the bytes of the result's tensors, unless it is saved, and then the outcome."""
        # Late, since they import ml_dtypes, which would add a second to every start.
        from tensorloft.programs._requests import decode_call
        from tensorloft.programs._values import refs_in

        workspace_id = caller.require(Role.EDITOR if request.save_as else Role.VIEWER)
        # Before any ref is resolved: a bare name may now mean what the first try saved.
        repeatable = request.save_as and request.request_id
        request_id = blake3(request.SerializeToString()).hexdigest() if repeatable else ""
        if request_id and (made := self._trees.saves.made_by(workspace_id, request_id)):
            yield Outcome(0, 0, version=made)
            return
        check, versions = self._checker(wanted), {}
        for ref in refs_in([each.value for each in decode_call(request).arguments]):
            if ref.text not in versions:
                check()
                versions[ref.text] = self._trees.resolve(caller, ref.text)
        run = Run(self._trees, versions, request, self._runtime.settings.program_timeout_s)
        if not request.save_as:
            with self._sandboxes.borrow(workspace_id, check) as link:
                yield from run.sending(link)
            yield run.outcome()
            return
        inputs = list(dict.fromkeys(each.ref for each in versions.values()))
        new = self._trees.saves.describe(
            caller, NewVersion(workspace_id, request.save_as, inputs=inputs)
        )
        with self._trees.writing(new, request_id) as draft:
            with self._sandboxes.borrow(workspace_id, check) as link:
                run.saving(link, draft)
            outcome = run.outcome(draft)
        yield outcome

    def _find(
        self,
        caller: Caller,
        trial_id: int,
        versions: list[StoredVersion],
        wanted: IsWanted,
        finite: bool,
    ) -> StoredVersion:
        trial, scans = self._runs.trial(caller, trial_id), self._scans(wanted)
        for version in versions:
            try:
                if scans.is_finite(version) == finite:
                    return version
            except NotFound:  # It was pruned meanwhile.
                continue
        if not versions:
            raise NotFound(f"the trial {trial.name!r} has no versions; save one with trial.save")
        found = "a NaN or an infinity" if finite else "only finite values"
        raise NotFound(f"every version of the trial {trial.name!r} has {found}")

    def _scans(self, wanted: IsWanted) -> Scans:
        return Scans(self._runtime.catalog, self._trees, self._checker(wanted))

    def _checker(self, wanted: IsWanted) -> Callable[[], None]:
        def check() -> None:
            if self._runtime.stopping.is_set():
                raise Unavailable("the server is stopping; try again")
            if not wanted():
                raise Unavailable("the call was cancelled")

        return check
