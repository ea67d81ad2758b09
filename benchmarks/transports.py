"""Peers that move a cached file from another process into NumPy: Flight, bare grpcio, bare TCP."""

import os
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import pyarrow as pa
from pyarrow import flight
from xxhash import xxh3_64_digest

BATCH_BYTES = 1 << 20  # The best size for Flight and for grpcio.
_RANGE = struct.Struct("<QQ")


class Transports:
    """Each method fills one new array with the file, cut among `streams` open connections."""

    def __init__(self, size_bytes: int, flight_port: int, grpc_port: int, tcp_port: int) -> None:
        self._size_bytes = size_bytes
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        address = f"grpc://127.0.0.1:{flight_port}"
        self._flights = [flight.connect(address, generic_options=options) for _ in range(4)]
        options += [("SingleThreadedUnaryStream", 1)]
        self._channels = [
            grpc.insecure_channel(f"127.0.0.1:{grpc_port}", options) for _ in range(4)
        ]
        self._sockets = [socket.create_connection(("127.0.0.1", tcp_port)) for _ in range(4)]

    def by_flight(self, streams: int) -> np.ndarray:
        def fill(stream: int, start: int, into: np.ndarray) -> None:
            ticket = flight.Ticket(_RANGE.pack(start, len(into)))
            for chunk in self._flights[stream].do_get(ticket):
                values = chunk.data.column(0).to_numpy()
                into[: len(values)], into = values, into[len(values) :]

        return self._gather(fill, streams)

    def by_grpc(self, streams: int, check: bool = False) -> np.ndarray:
        """The messages are plain bytes, so protobuf copies nothing. `check` hashes each."""

        def fill(stream: int, start: int, into: np.ndarray) -> None:
            read = self._channels[stream].unary_stream("/Bare/Read")
            for message in read(_RANGE.pack(start, len(into))):
                into[: len(message)], into = np.frombuffer(message, np.uint8), into[len(message) :]
                if check:
                    xxh3_64_digest(message)

        return self._gather(fill, streams)

    def by_tcp(self, streams: int) -> np.ndarray:
        def fill(stream: int, start: int, into: np.ndarray) -> None:
            self._sockets[stream].sendall(_RANGE.pack(start, len(into)))
            while len(into):
                into = into[self._sockets[stream].recv_into(into.data, 0, socket.MSG_WAITALL) :]

        return self._gather(fill, streams)

    def close(self) -> None:
        for each in *self._flights, *self._channels, *self._sockets:
            each.close()

    def _gather(self, fill: Callable[[int, int, np.ndarray], None], streams: int) -> np.ndarray:
        data = np.empty(self._size_bytes, np.uint8)
        edges = [self._size_bytes * number // streams for number in range(streams + 1)]
        parts = [data[start:end] for start, end in pairwise(edges)]
        with ThreadPoolExecutor(streams) as threads:
            list(threads.map(fill, range(streams), edges, parts))
        return data


@contextmanager
def serving(path: Path) -> Iterator[Transports]:
    command = sys.executable, __file__, path
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        ports = map(int, process.stdout.readline().split())
        with closing(Transports(path.stat().st_size, *ports)) as transports:
            yield transports


def _serve(path: Path) -> None:
    mapped = pa.array(np.memmap(path, np.uint8, "r"))

    class Flights(flight.FlightServerBase):
        def do_get(self, context: Any, ticket: flight.Ticket) -> flight.RecordBatchStream:
            table = pa.table([mapped.slice(*_RANGE.unpack(ticket.ticket))], ["bytes"])
            return flight.RecordBatchStream(pa.Table.from_batches(table.to_batches(BATCH_BYTES)))

    class Ranges(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with path.open("rb") as file:
                while asked := self.rfile.read(_RANGE.size):
                    self.connection.sendfile(file, *_RANGE.unpack(asked))

    def read(request: bytes, context: object) -> Iterator[bytes]:
        start, size_bytes = _RANGE.unpack(request)
        with path.open("rb") as file:
            for at in range(start, start + size_bytes, BATCH_BYTES):
                yield os.pread(file.fileno(), min(BATCH_BYTES, start + size_bytes - at), at)

    # Once it has freed a larger block, glibc reuses the messages' memory, as it does for ours.
    np.empty(8 * BATCH_BYTES, np.uint8)
    methods = {"Read": grpc.unary_stream_rpc_method_handler(read)}
    bare = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("Bare", methods)]
    )
    grpc_port = bare.add_insecure_port("127.0.0.1:0")
    bare.start()
    flights = Flights("grpc://127.0.0.1:0")
    ranges = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Ranges)
    ranges.daemon_threads = True
    threading.Thread(target=ranges.serve_forever, daemon=True).start()
    print(flights.port, grpc_port, ranges.server_address[1], flush=True)
    sys.stdin.read()
    flights.shutdown()
    bare.stop(0)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
