"""`python -m fuzz.driver TARGET [libFuzzer's arguments]`. Given a file, it replays that input."""

import sys
from importlib import import_module

import atheris

name = sys.argv.pop(1)
with atheris.instrument_imports(include=["fuzz", "tensorloft", "tensorloft_server"]):
    target = import_module(f"fuzz.{name}")
atheris.Setup(sys.argv, target.check)
atheris.Fuzz()
