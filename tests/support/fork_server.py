"""The far side of `tests.support.forks`: import some modules, then fork for each request.

It runs as a script under any Python, so it uses the standard library alone.
"""

import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys
from contextlib import suppress


def preload(name):
    """Import a module, or with `package.*` each module of a package."""
    module = importlib.import_module(name.removesuffix(".*"))
    if name.endswith(".*"):
        for each in pkgutil.iter_modules(module.__path__):
            importlib.import_module(f"{module.__name__}.{each.name}")


def await_request(control):
    """Return a request's descriptors in a new process. The server itself never returns."""
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if not os.fork():
            control.close()
            return descriptors
        for each in descriptors:
            os.close(each)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)


def fork_and_report(link):
    """Return in a new process, whose id and then exit status this one writes to `link`."""
    if child := os.fork():
        os.closerange(0, 3)
        with suppress(OSError):
            os.write(link, b"%d\n" % child)
            os.write(link, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    os.close(link)


def run(arguments, env, cwd):
    """Do what `python ARGUMENTS...` does, for `-m MODULE` or a script."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


def main():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the tests and the forks.
    gc.disable()
    for name in sys.argv[2:]:
        preload(name)
    gc.freeze()  # Or each fork would copy every page, to collect nothing.
    gc.enable()
    link, *streams = await_request(socket.socket(fileno=int(sys.argv[1])))
    with open(link, closefd=False) as lines:
        request = json.loads(lines.readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    fork_and_report(link)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run(**request)


if __name__ == "__main__":
    main()
