"""The domain services, which gRPC, the JSON gateway and the console all call."""

from tensorloft_server.access.service import Access
from tensorloft_server.admin.service import Admin
from tensorloft_server.boards.service import Boards
from tensorloft_server.contents.service import Contents
from tensorloft_server.programs.service import Programs
from tensorloft_server.runs.records.service import Records
from tensorloft_server.runs.service import Runs
from tensorloft_server.runs.trials.monitor import Monitor
from tensorloft_server.runtime.context import Runtime
from tensorloft_server.trees.ranges import Ranges
from tensorloft_server.trees.repos import Repos
from tensorloft_server.trees.service import Trees
from tensorloft_server.trees.watch_patches import Patches
from tensorloft_server.trees.watches import Watches
from tensorloft_server.webhooks.service import Webhooks


class Domains:
    """One service for each domain, each given the ones below it."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.access = Access(runtime)
        self.contents = Contents(runtime)
        self.webhooks = Webhooks(runtime)
        self.monitor = Monitor(runtime.catalog)
        self.runs = Runs(runtime, self.contents)
        self.records = Records(runtime.catalog, self.contents)
        self.trees = Trees(runtime, self.contents, self.runs)
        self.ranges = Ranges(self.trees, self.contents.values)
        self.repos = Repos(runtime.catalog, self.trees)
        self.watches = Watches(runtime.catalog, self.access)
        self.patches = Patches(runtime, self.contents.patches, self.trees)
        self.programs = Programs(runtime, self.contents, self.runs, self.trees)
        self.boards = Boards(runtime, self.access, self.runs, self.trees, self.programs)
        self.admin = Admin(runtime, self.contents, self.runs, self.trees)
