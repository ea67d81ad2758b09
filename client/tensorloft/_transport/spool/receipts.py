"""What a spool remembers of a trial whose checkpoints have gone to the server.

Without a receipt, a launch that cannot reach the server would mistake the trial for a new one.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from blake3 import blake3

from tensorloft._core.files import write_private
from tensorloft._transport.spool.destination import Destination
from tensorloft._transport.spool.folder import Spool
from tensorloft._transport.spool.journal import MALFORMED


@dataclass(frozen=True)
class Receipt:
    """Records the newest checkpoint of a trial that the server has accepted from this spool."""

    destination: Destination
    step: int
    save_time: float

    def write(self, spool: Spool) -> None:
        to = self.destination
        store = blake3(json.dumps([to.store_id, to.workspace]).encode()).hexdigest(8)
        path = spool.receipts / f"{'-'.join(to.file_keys)}-{store}.json"
        if not (earlier := _read(path)) or earlier.save_time < self.save_time:
            with suppress(OSError):
                spool.create()
                write_private(path, json.dumps(asdict(self)))


def receipts_like(spool: Spool, trial: Destination) -> list[Receipt]:
    """Return the receipts that match either of the trial's names, oldest first."""
    found = filter(None, map(_read, spool.receipt_paths(trial)))
    return sorted(found, key=lambda each: each.save_time)


def _read(path: Path) -> Receipt | None:
    with suppress(OSError, *MALFORMED):
        fields = json.loads(path.read_bytes())
        (to := Destination(**fields["destination"])).check()
        return Receipt(to, int(fields["step"]), float(fields["save_time"]))
    return None
