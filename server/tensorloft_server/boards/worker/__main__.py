"""A worker's first steps, which come before its slow imports."""

import logging
import os
import sys
import threading
from types import ModuleType

from tensorloft_server.boards.worker.contract import CONFIG_VARIABLE, WorkerConfig


def _end_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def main() -> None:
    if CONFIG_VARIABLE not in os.environ:
        sys.exit("This is started by the server; run `tensorloft board launch` instead.")
    config = WorkerConfig.from_json(os.environ.pop(CONFIG_VARIABLE))
    if config.ends_with_stdin:
        threading.Thread(target=_end_with_stdin, daemon=True).start()
    logging.basicConfig(format="%(levelname)s: %(message)s", level=logging.WARNING)
    os.environ["GRPC_VERBOSITY"] = "NONE"  # Its failures reach us as statuses.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # No linear algebra is done here.
    # TensorBoard's own switch for doing without TensorFlow, which takes seconds to import.
    sys.modules["tensorboard.compat.notf"] = ModuleType("notf")

    from tensorloft_server.boards.worker.listener import serve

    serve(config)


if __name__ == "__main__":
    main()
