"""The byte store's parts, which the domains that keep bytes share."""

from tensorloft_server.contents.collector import Collector
from tensorloft_server.contents.compactor import Compactor
from tensorloft_server.contents.leases import Leases
from tensorloft_server.contents.packs import Packs
from tensorloft_server.contents.patch_cache import PatchCache
from tensorloft_server.contents.rewriting import Rewriter
from tensorloft_server.contents.room import Room
from tensorloft_server.contents.values import Values
from tensorloft_server.runtime.context import Runtime


class Contents:
    """The byte store of one server. It checks no access: the domains above it do."""

    def __init__(self, runtime: Runtime) -> None:
        self.leases = Leases(runtime)
        self.room = Room(runtime)
        self.packs = Packs(runtime, self.leases, self.room)
        self.values = Values(runtime, self.leases, self.packs)
        self.patches = PatchCache()
        rewriter = Rewriter(runtime, self.leases, self.packs)
        self.collector = Collector(runtime, self.leases, self.packs, rewriter)
        self.compactor = Compactor(runtime, self.leases, rewriter)
