"""Callers of each kind, who note what was acknowledged and can check that exactly that is there.

Calling one does its next operation, which is tried until it is acknowledged. What they keep does
not grow, so a round of a long test costs as little as its first.
"""

import itertools
from collections import Counter
from contextlib import contextmanager

from tensorloft._transport.lanes.choice import LANES
from tests.support.nudging import nudged
from tests.support.trees import noise, picture, same

_KEPT_VERSIONS = 3
_STEPS_IN_A_TRIAL = 6
_LARGE_BYTES = 64 << 10
_PATIENCE_S = 120


class Caller:
    """A client, and its counts of each kind of work."""

    lane = "auto"

    def __init__(self, server):
        self.server, self.loft = server, server.connect(lane=self.lane, retry_s=_PATIENCE_S)
        self.acknowledged = Counter()
        self.under_way = None
        """The kind of the operation that awaits its answer, and how many came before it."""

    @contextmanager
    def doing(self, kind):
        self.under_way = kind, self.acknowledged[kind]
        yield
        self.under_way = None
        self.acknowledged[kind] += 1

    def check(self):
        pass

    def close(self):
        self.loft.close()


class Saver(Caller):
    """Saves on one lane, and deletes all but its newest versions to the trash."""

    def __init__(self, server, lane):
        self.lane = lane
        super().__init__(server)
        self.name, self.step, self.saved = lane, 0, {}

    def __call__(self):
        if len(self.saved) > _KEPT_VERSIONS:
            oldest = next(iter(self.saved))
            with self.doing("deleting a version"):
                assert self.loft.delete(oldest) == 1
            del self.saved[oldest]
        else:
            self.step += 1
            version, tree = self.save()
            assert version.number == self.step
            self.saved[version.ref] = tree

    def save(self):
        """A tensor and a text are the step's own, one tensor lasts, and one is every lane's."""
        own, step = LANES.index(self.lane), self.step
        tree = [noise([own, step, 0], _LARGE_BYTES), noise([own, step // 5, 1]), noise(step % 7)]
        tree.append(noise([own, step, 2], _LARGE_BYTES // 4).tobytes().hex())
        with self.doing(f"saving by {self.lane}"):
            return self.loft.save(self.name, tree), tree

    def check(self):
        listed = self.loft.versions(self.name) if self.saved else []
        assert [each.ref for each in listed] == list(self.saved)
        assert all(same(self.loft.load(ref), tree) for ref, tree in self.saved.items())
        self.loft._session.lanes._skipped_until.clear()  # A kill makes a lane rest.


class Patcher(Saver):
    """Saves deltas, which also gives compaction a history to patch."""

    def __init__(self, server):
        super().__init__(server, "auto")
        self.name, self.weights = "delta", noise(99, _LARGE_BYTES)

    def save(self):
        self.weights = nudged(self.weights, self.step)
        with self.doing("saving a delta"):
            version = self.loft.save(self.name, self.weights, delta=True)
        self.acknowledged["deltas sent as patches"] += version.sent_bytes < _LARGE_BYTES
        return version, self.weights


class Logger(Caller):
    """Logs a scalar, a small image and a large one at each step, and deletes its older trials."""

    def __init__(self, server):
        super().__init__(server)
        self._numbers, self.trial, self.logged = itertools.count(), None, {}

    def __call__(self):
        if len(self.logged) > 2:
            with self.doing("deleting a trial"):
                self.loft.delete_trial("load", oldest := next(iter(self.logged)))
            del self.logged[oldest]
            return
        if not self.trial or len(self.logged[self.trial.name]) == _STEPS_IN_A_TRIAL:
            if self.trial:
                self.trial.close()
            name = f"t{next(self._numbers)}"
            self.trial = self.loft.trial("load", name, capture=False, patience_s=_PATIENCE_S)
            self.logged[name] = []
        steps = self.logged[self.trial.name]
        seed = self.acknowledged["logging"]
        images = {"small": picture(seed, 2), "large": picture(seed, 128)}
        with self.doing("logging"):
            self.trial.log({"loss": len(steps)}, step=len(steps))
            for tag, image in images.items():
                self.trial.log_image(tag, image, len(steps))
            self.trial.flush()
        steps.append(images)

    def check(self):
        listed = [each for found in self.loft.experiments() for each in found.trials]
        assert sorted(each.name for each in listed) == sorted(self.logged)
        for name, steps in self.logged.items():
            losses = self.loft.scalars("load", name, "loss", raw=True).values
            assert list(losses) == list(range(len(steps)))
            for tag in steps[0]:
                found = [each.encoded for each in self.loft.images("load", name, tag)]
                assert same(found, [each[tag] for each in steps])

    def close(self):
        if self.trial:
            self.trial.close()
        super().close()


class Compactor(Caller):
    """Compacts every tree."""

    def __call__(self):
        with self.doing("compacting"):
            done = self.loft.compact()
        assert not done.damaged_piece_count
        self.acknowledged["pieces compacted"] += done.compacted_piece_count


class Collector(Caller):
    """Empties the trash, and collects the garbage."""

    def __call__(self):
        with self.doing("collecting"):
            done = self.loft.gc(empty_trash=True)
        assert done.freed_bytes >= 0
        self.acknowledged["entries emptied from the trash"] += done.emptied_count
        self.acknowledged["blobs removed"] += done.removed_blob_count
