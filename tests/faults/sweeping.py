"""Doing some work again and again with a fault at each step in turn, on each kind of store."""

import pytest

from tensorloft_server.storage.store import open_blobs
from tests.faults.faulty import FAULTS
from tests.support.server import wait_for
from tests.support.trees import blob_files

BACKENDS = ("sqlite+folder", "postgres+s3")
_MOST_STEPS = 200


def _in_turns(stride):
    """One step in `stride` meets a fault, and the faults take turns."""
    steps, faults = range(1 + stride // 2, _MOST_STEPS, stride), list(FAULTS)
    return [(step, faults[n % len(faults)]) for n, step in enumerate(steps)]


PLANS = [
    pytest.param((BACKENDS[0], _in_turns(1)), id=BACKENDS[0], marks=pytest.mark.slow),
    pytest.param((BACKENDS[1], _in_turns(5)), id=BACKENDS[1], marks=pytest.mark.slow),
    *(
        pytest.param(
            (backends, [(step, fault) for step in range(1, _MOST_STEPS)]),
            id=f"{backends}-{fault} everywhere",
            marks=pytest.mark.soak,
        )
        for backends in BACKENDS
        for fault in FAULTS
    ),
]


class Sweep:
    """A faulty server on an empty store, and the steps and faults to try on it."""

    def __init__(self, server, s3, plan):
        self.server, self.fault_count = server, 0
        self._s3, self._plan = s3, plan
        self._others_uploads = s3 and s3.unfinished_uploads()

    def tries(self, work, prepare=lambda loft, number: None, **options):
        """Do `work` with each fault of the plan, until it takes fewer steps than the plan's next.

        Yields a new client, the number of the try, and whether the work was acknowledged. The store
        must be sound after each try, and at the end it must be possible to empty it.
        """
        server = self.server.start()
        for number, (step, fault) in enumerate(self._plan, 1):
            with server.connect(retry_s=0, **options) as loft:
                prepare(loft, number)
                server.arm(step, fault)
                try:
                    work(loft, number)
                    acknowledged = True
                except FAULTS[fault]:
                    acknowledged = False
                steps = server.disarm()
            print(f"{fault} at step {step}:", ", ".join(steps))  # Shown if the test fails.
            with server.connect() as loft:
                yield loft, number, acknowledged
                # Not sooner: it marks a piece that has no bytes, and a save would then repair that.
                assert loft.fsck(deep=True, trash=True) == []
            if len(steps) < step:
                assert acknowledged and len(steps) >= 2
                assert leaves_no_garbage(server, self.blob_sizes)
                return
            self.fault_count += 1
        pytest.fail("the work takes ever more steps")

    def blob_sizes(self):
        """Return the size of each blob. An upload to S3 that has not ended counts as one byte."""
        if not self._s3:
            return [path.stat().st_size for path in blob_files(self.server.data)]
        arguments = self.server.arguments
        blobs = open_blobs(self.server.data, arguments[arguments.index("--blobs") + 1])
        unfinished = self._s3.unfinished_uploads() - self._others_uploads
        return [each.size_bytes for each in blobs.list("packs")] + [1] * len(unfinished)


def leaves_no_garbage(server, blobs):
    """Delete everything, and collect until `blobs()` is empty."""
    with server.connect() as loft:
        for version in loft.trees():
            loft.delete(version.name, all_versions=True)
        for experiment in loft.experiments():
            loft.delete_experiment(experiment.name)
        return wait_for(lambda: loft.gc(empty_trash=True) and not blobs(), 20, "an empty store")
