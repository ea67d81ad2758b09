"""Generate `tensorloft.proto` from `proto/`; with `--check`, fail if it is out of date.

Run it with the Python of the `codegen` dependency group, as `make stubs` does.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = Path("tensorloft/proto")


def generate(out: Path) -> None:
    sources = sorted((ROOT / "proto").rglob("*.proto"))
    services = [path for path in sources if "\nservice " in path.read_text(encoding="utf-8")]
    plugins = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for outputs, files in (("python", "mypy"), sources), (("grpc_python", "mypy_grpc"), services):
        flags = [f"--{name}_out={'quiet:' * name.startswith('mypy')}{out}" for name in outputs]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", *flags, *files]
        subprocess.run(command, check=True, env={**os.environ, "PATH": plugins})
    for folder in [out / PACKAGE, *(out / PACKAGE).rglob("*/")]:
        (folder / "__init__.py").touch()


def contents(folder: Path) -> dict[Path, bytes]:
    return {
        path.relative_to(folder): path.read_bytes()
        for path in folder.rglob("*")
        if path.suffix in (".py", ".pyi")
    }


def main() -> None:
    target = ROOT / "client" / PACKAGE
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        fresh, present = contents(Path(scratch) / PACKAGE), contents(target)
        stale = sorted(
            str(name) for name in fresh | present if fresh.get(name) != present.get(name)
        )
        if stale and "--check" in sys.argv:
            sys.exit(f"Generated code is out of date; run `make stubs`: {', '.join(stale)}")
        if stale:
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(Path(scratch) / PACKAGE, target)


if __name__ == "__main__":
    main()
