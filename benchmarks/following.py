"""An inference process that follows a trainer, beside sending it a safetensors file."""

import itertools
import socket
import socketserver
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import tensorloft
from benchmarks.bare_patches import bare_patching
from benchmarks.harness import Bench, Bound, Contestant, Ratio, Row, Timing, peak_mb
from benchmarks.servers import Server
from benchmarks.snapshots import snapshots

LINK_BYTES_PER_S = 1e9 / 8
WATCHERS = 1000
_BURST_S = 0.004
"""How much of a late wake-up a link makes good, so that it reaches its rate."""

State = dict[str, torch.Tensor]


def run(bench: Bench) -> Iterator[Row]:
    with bench.server() as server:
        yield from _following(bench, server)
    with bench.server() as server, server.connect() as loft:
        watches = [loft.watch("policy") for _ in range(WATCHERS)]
        version = loft.save("policy", {"w": torch.ones(3)})
        assert all(next(each) == version for each in watches)
        yield Bound(f"The server's memory, {WATCHERS:,} watchers", peak_mb(server.pid), 500, "MB")


def _following(bench: Bench, server: Server) -> Iterator[Row]:
    files = snapshots()
    # There and back again, so that each state is one step from the one before.
    steps = map(_read, itertools.cycle([*files, *files[-2:0:-1]]))
    state = next(steps)
    model, peer_model, lock = _module(state), _module(state), _TimedLock()
    bytes_per_change: list[float] = []
    changed = 0

    def train() -> None:
        nonlocal state, changed
        before, state = state, next(steps)
        changed = sum(int((_bits(before[k]) != _bits(state[k])).count_nonzero()) for k in state)

    def through_tensorloft() -> None:
        trainer.save("policy", state, delta=True)
        follower.update(timeout_s=60)

    def through_file() -> None:
        safetensors.torch.save_file(state, bench.scratch / "sent.safetensors")
        with socket.create_connection(file_link) as link:
            _send_file(link, bench.scratch / "sent.safetensors")
            _receive_file(link, bench.scratch / "received.safetensors")
        peer_model.load_state_dict(
            safetensors.torch.load_file(bench.scratch / "received.safetensors")
        )

    def check_follower(_: None) -> None:
        _assert_holds(model, state)
        bytes_per_change.append(follower.received_bytes / changed)

    def keep_and_return(link: socket.socket) -> None:
        _receive_file(link, bench.scratch / "kept.safetensors")
        _send_file(link, bench.scratch / "kept.safetensors")

    with ExitStack() as stack:
        file_link = stack.enter_context(_shaped(stack.enter_context(_listening(keep_and_return))))
        trainer, inference = (stack.enter_context(_over_link(server)) for _ in range(2))
        follower = inference.follow("policy", into=model, lock=lock)
        through_tensorloft()
        rounds = min(bench.rounds, len(files) - 2)  # A state that the server has had is not sent.
        ours, bare, by_file, from_memory = bench.race(
            Contestant("Tensorloft", through_tensorloft, check_follower, train),
            bare_patching(bench.scratch / "patched", files),
            Contestant(
                "A safetensors file, up and down",
                through_file,
                _holds(peer_model, lambda: state),
                most_rounds=1,  # The link's rate decides its time.
            ),
            Contestant(
                "load_state_dict from memory",
                lambda: peer_model.load_state_dict(state),
                _holds(peer_model, lambda: state),
            ),
            rounds=rounds,
        )
    received = statistics.median(bytes_per_change)
    yield Bound("Bytes received for each changed value", received, 1.6, "bytes")
    work = "From the trainer's step to the follower's model, 1 Gbit/s"
    yield Ratio(work, ours, bare, target=0.7, aim=1)
    # The link sets the file's time and the processor sets ours, so this varies with the machine.
    yield Ratio(work, ours, by_file, target=1.5, aim=8)
    held = Timing("Tensorloft", lock.seconds[-rounds:])
    yield Ratio("Hold the follower's lock", held, from_memory, round(1 / 1.3, 2), round(1 / 0.7, 2))


class _TimedLock:
    """Notes how long it was held each time."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def __enter__(self) -> None:
        self._taken = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self.seconds.append(time.perf_counter() - self._taken)


def _read(path: Path) -> State:
    """Return a snapshot in memory of its own, as a trainer's weights are."""
    return {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}


def _module(state: State) -> torch.nn.Module:
    """Return a module of zeros with that state dict's keys."""
    root = torch.nn.Module()
    for name, tensor in state.items():
        *parents, last = name.split(".")
        module = root
        for part in parents:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(last, torch.nn.Parameter(torch.zeros_like(tensor)))
    return root


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16)


def _assert_holds(model: torch.nn.Module, state: State) -> None:
    assert all(_bits(each).equal(_bits(state[name])) for name, each in model.state_dict().items())


def _holds(model: torch.nn.Module, state: Callable[[], State]) -> Callable[[Any], None]:
    return lambda _: _assert_holds(model, state())


def _send_file(link: socket.socket, path: Path) -> None:
    with path.open("rb") as file:
        link.sendfile(file)
    link.shutdown(socket.SHUT_WR)


def _receive_file(link: socket.socket, path: Path) -> None:
    with path.open("wb") as file:
        while data := link.recv(1 << 20):
            file.write(data)


@contextmanager
def _listening(serve: Callable[[socket.socket], None]) -> Iterator[tuple[str, int]]:
    """Yield a loopback address, each of whose connections is served on a thread."""
    handler: Any = lambda link, *_: serve(link)  # noqa: E731
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield "127.0.0.1", listener.server_address[1]
        finally:
            listener.shutdown()


class _Direction:
    """One way of a link, whose rate all its connections share."""

    def __init__(self) -> None:
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 18):
                with self._lock:
                    begins = max(self._free_at, time.perf_counter() - _BURST_S)
                    ends = self._free_at = begins + len(data) / LINK_BYTES_PER_S
                time.sleep(max(ends - time.perf_counter(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


@contextmanager
def _shaped(address: tuple[str, int]) -> Iterator[tuple[str, int]]:
    """Yield an address that reaches `address` at the link's rate, each way."""
    up, down = _Direction(), _Direction()

    def relay(near: socket.socket) -> None:
        with socket.create_connection(address) as far:
            threading.Thread(target=up.carry, args=(near, far), daemon=True).start()
            down.carry(far, near)

    with _listening(relay) as shaped:
        yield shaped


@contextmanager
def _over_link(server: Server) -> Iterator[tensorloft.Loft]:
    """Yield a client on the `grpc` lane, so that its every byte crosses a link of its own."""
    host, _, port = server.address.rpartition(":")
    with (
        _shaped((host, int(port))) as (near_host, near_port),
        tensorloft.connect(f"{near_host}:{near_port}", server.token, "", lane="grpc") as loft,
    ):
        yield loft
