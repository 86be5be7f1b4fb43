"""Finding the compilers and interpreters, and what a sandbox must see of each."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

from accuracy.programs.sandbox import Invocation, Lacking

INSIDE = Path(__file__).with_name("inside")
SCRIPTS = {"/opt/scorer/inside": INSIDE}
_LIBRARIES = ("numpy", "sympy", "mpmath", "pylatexenc")
_DEBIAN_PACKAGES = {"g++": "g++", "php": "php-cli", "ruby": "ruby", "node": "nodejs npm"}
_PHP_SETTINGS = ("/etc/php", "/etc/php.ini", "/etc/php.d")  # they load its extensions
_SYSTEM_PACKAGES = ("/usr/local/lib/node_modules", "/usr/share/nodejs")
_NPM = "`npm install --global typescript@5 lodash`"


def tool(name: str) -> Invocation:
    if not (found := shutil.which(name)):
        raise Lacking(f"{name}. To install it: `sudo apt install {_DEBIAN_PACKAGES[name]}`")
    program = Path(found).resolve()
    settings = {path: Path(path) for path in _PHP_SETTINGS if name == "php"}
    return Invocation([str(program)], _installation(program) | settings)


def python(module: str) -> Invocation:
    """This Python with its installed libraries, running the `main` of a module in inside/."""
    program = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    specs = filter(None, map(importlib.util.find_spec, _LIBRARIES))
    libraries = {str(folder): folder for folder in (Path(str(spec.origin)).parents[1] for spec in specs)}
    environment = {
        "PYTHONPATH": os.pathsep.join(["/opt/scorer", *libraries]),
        "PYTHONHASHSEED": "0",  # so that a set's order gives the same verdict each time
        "OMP_NUM_THREADS": "1",
    }
    words = [str(program), "-S", "-W", "ignore", "-c", f"from inside.{module} import main; main()"]
    return Invocation(words, _installation(program) | libraries | SCRIPTS, environment, talks=True)


def node_with(package: str) -> Invocation:
    node = tool("node")
    folder = _node_package(package, Path(node.words[0]))
    return Invocation(node.words, {**node.mounts, f"/node_modules/{package}": folder})


def identity(command: Invocation) -> str:
    """It changes when the program, or a package mounted for it, is replaced."""
    paths = [Path(command.words[0]), *(path / "package.json" for path in command.mounts.values())]
    return str([(str(path), path.stat().st_size, path.stat().st_mtime) for path in paths if path.is_file()])


def _installation(program: Path) -> dict[str, Path]:
    """Not its whole prefix, which may be the user's home."""
    if program.is_relative_to("/usr"):
        return {}
    folders = [program.parents[1] / name for name in ("lib", "lib64", "libexec", "include")]
    return {str(path): path for path in (program, *folders) if path.exists()}


def _node_package(name: str, node: Path) -> Path:
    roots = [*filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)), "node_modules"]
    if tsc := shutil.which("tsc"):  # it shows where npm installs, whatever its prefix
        roots.append(str(Path(tsc).resolve().parent.parent.parent))
    roots += [str(node.parents[1] / "lib/node_modules"), *_SYSTEM_PACKAGES]
    versions = []
    for folder in (Path(root, name) for root in roots):
        if (folder / "package.json").is_file():
            versions.append(json.loads((folder / "package.json").read_bytes())["version"])
            # Other releases compile some programs differently, and so give other verdicts.
            if name != "typescript" or versions[-1].startswith("5."):
                return folder.resolve()
    wanted = f"{name} 5, and not {versions[0]}" if versions else f"the npm package {name}"
    raise Lacking(f"{wanted}. To install it: {_NPM}")
