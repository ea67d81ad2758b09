"""W&B's log. Reading it as it grows gives the same records, and any run in it can be packed."""

import io
import json
import zlib
from contextlib import suppress

from fuzz.folders import NEXT_FILE, folder_of
from fuzz.tracked_runs import check_run
from tensorloft import InvalidInput
from tensorloft._api.trackers import wandb_log
from tensorloft._api.trackers.wandb_runs import WandbRun, record_type

Record = record_type()


def _framed(payloads: list[bytes]) -> bytes:
    data = bytearray(wandb_log.HEADER)
    for payload in payloads:
        is_first = True
        while is_first or payload:
            room = wandb_log.BLOCK_BYTES - len(data) % wandb_log.BLOCK_BYTES
            if room < wandb_log.FRAGMENT.size:
                data += bytes(room)
                continue
            room -= wandb_log.FRAGMENT.size
            part, payload = payload[:room], payload[room:]
            kind = (2 if payload else 1) if is_first else (3 if payload else 4)
            checksum = zlib.crc32(bytes([kind]) + part)
            data += wandb_log.FRAGMENT.pack(checksum, len(part), kind) + part
            is_first = False
    return bytes(data)


def seeds() -> list[bytes]:
    def items(**values: object) -> list[dict[str, object]]:
        return [{"key": key, "value_json": json.dumps(each)} for key, each in values.items()]

    media = items(
        h={"_type": "histogram", "values": [1], "bins": [0, 1]},
        p={"_type": "histogram", "values": [1], "packedBins": {"min": 0, "size": 1}},
        i={"_type": "images/separated", "filenames": ["a"], "captions": ["c"]},
        t={"_type": "table-file", "path": "t"},
    )
    typed = [{"nested_key": ["a", "b"], "number": 0.5}, {"key": "s", "text": "x"}]
    run = {"run_id": "r", "tags": ["t"], "config": {"update": items(a={"b": 1})}}
    records = [
        Record(run={**run, "start_time": {"seconds": 9}}),
        Record(metric={"glob_name": "*", "step_metric": "x"}),
        Record(history={"item": items(_step=0, _timestamp=9.5, x=2, loss=0.5)}),
        Record(exit={"exit_code": 1}),
        Record(history={"item": [*media, *typed]}),
        Record(config={"remove": [{"nested_key": ["a", "b"]}]}),
        Record(summary={"update": items(best=1)}),
        Record(output_raw={"line": "text\n", "timestamp": {"seconds": 9}}),
        Record(stats={"item": items(cpu=1.5), "timestamp": {"seconds": 9}}),
    ]
    payloads = [each.SerializeToString() for each in records]
    return [_framed(payloads[:4]), NEXT_FILE.join(payloads)]


def _records(data: bytes, start: int, stop: int) -> list[tuple[int, bytes]]:
    return list(wandb_log.read_records(io.BytesIO(data), start, stop, lambda offset: None))


def check(data: bytes) -> None:
    # No mutation keeps a checksum right, so payloads between separators are framed here.
    if NEXT_FILE in data:
        payloads = data.split(NEXT_FILE)
        long = _framed(across_blocks := [bytes(32_740 + len(data) % 32), *payloads])
        assert [each for _, each in _records(long, 0, len(long))] == across_blocks
        data = _framed(payloads)
    with suppress(InvalidInput):
        early = _records(data, 0, len(data) // 2)
        later = _records(data, early[-1][0] if early else 0, len(data))
        assert early + later == _records(data, 0, len(data))
    with folder_of(data, ["run.wandb"]) as folder:
        check_run(lambda remarks: WandbRun(folder / "run.wandb", remarks))
