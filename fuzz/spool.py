"""A journal that a dead process left: its description, a segment of points, and a save.

What is damaged must be found so, and what is read must be what was written.
"""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from fuzz.folders import NEXT_FILE, folder_of
from tensorloft import CorruptData
from tensorloft._transport.spool import saves
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.journal import Description, Journal
from tensorloft._transport.spool.points import Segments, decode_records, encode_record
from tensorloft._transport.upload import Outgoing
from tensorloft._values.manifests.decode import decode_tree
from tensorloft._values.manifests.encode import encode_tree
from tensorloft.proto.v1.runs_pb2 import LogRequest, ReportAttemptRequest
from tensorloft.proto.v1.trees_pb2 import CommitHeader

_NAMES = ("journal.json", "points-000000001", "1.save")
_TRIAL = Destination("127.0.0.1:1", "default", "store", "experiment", "trial", trial_id=1)
_BATCHES = [LogRequest(sequence=n, scalars=[{"tag": "loss", "steps": [n]}]) for n in (1, 2, 3)]
_ARRAY = np.arange(4, dtype=np.uint8)


def seeds() -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        description = Description(_TRIAL, ReportAttemptRequest(trial_id=1))
        journal = Journal(Spool(Path(folder), 1 << 20), description)
        points = Segments(journal, "points", obeys_limit=False)
        for batch in _BATCHES:
            points.append(encode_record(batch))
        save = Outgoing.of_tree(CommitHeader(), encode_tree({"w": _ARRAY})).prepare()
        reserved = saves.reserve_file(path := journal.folder(), "0", saves.file_bytes(save))
        saves.write_save(reserved, save).rename(path / _NAMES[-1])
        journal.release()
        return [NEXT_FILE.join((path / name).read_bytes() for name in _NAMES)]


def check(data: bytes) -> None:
    with folder_of(data, _NAMES) as path:
        with suppress(CorruptData):
            if found := saves.newest_checkpoint([path], "tree"):
                np.testing.assert_equal(decode_tree(found.outline, found.fetch), {"w": _ARRAY})
        with suppress(CorruptData):
            if journal := Journal.take_over(Spool(path.parent, 0), path):
                journal.release()
                _check_description(journal.description)
                _check_points(path)


def _check_description(description: Description) -> None:
    to = description.destination
    to.is_same_trial(_TRIAL)
    LogRequest(trial_id=to.trial_id)
    to.open_request()
    description.to_json()


def _check_points(journal: Path) -> None:
    for segment in journal.glob("points-*"):
        assert all(
            each is None or each in _BATCHES
            for each in decode_records(segment.read_bytes(), LogRequest)
        )
