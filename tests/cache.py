"""What the slow tests install and compile is kept in the user's cache folder, which may be deleted."""

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

import platformdirs

# Found at import, since the tests then point XDG_CACHE_HOME at a temporary folder.
USERS_CACHE = platformdirs.user_cache_path()
FOLDER = USERS_CACHE / "llm-sut-tests"
_ENVIRONMENT = sys.version + (Path(__file__).parents[1] / "requirements-dev.txt").read_text()


def folder_of(make, *key):
    """The folder that `make` fills. It is called once for each key, however many processes ask."""
    folder = FOLDER / hashlib.sha256(repr((_ENVIRONMENT, key)).encode()).hexdigest()[:16]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (whole := folder / ".whole").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            whole.touch()
    return folder


def with_ccache():
    """An environment whose compilers go through Debian's ccache, where it is installed, as the Makefile's do.

    Name sources by relative paths, so that every checkout shares their objects.
    """
    path = f"/usr/lib/ccache:{os.environ['PATH']}"
    return {"CCACHE_DIR": str(USERS_CACHE / "ccache")} | os.environ | {"PATH": path}
