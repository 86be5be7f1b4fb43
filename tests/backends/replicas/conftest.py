import os

import pytest

from tests import packages
from tests.backends.replicas.ray_cluster import two_nodes

RAY = "ray==2.61.0"


@pytest.fixture(scope="module")
def cluster(pytestconfig):
    """The address of a two-node cluster, with Ray importable for as long."""
    ray_folder = packages.install_with_dependencies(RAY)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ray_folder)
        patch.setenv("PYTHONPATH", f"{pytestconfig.rootpath}{os.pathsep}{ray_folder}", prepend=os.pathsep)
        patch.setenv("RAY_AUTH_MODE", "disabled")
        patch.setenv("PYTHONDONTWRITEBYTECODE", "")  # or each of Ray's many processes compiles Ray again
        with two_nodes() as address:
            yield address


@pytest.fixture(params=["this machine", pytest.param("Ray", marks=pytest.mark.slow)])
def ray_address(request):
    return request.getfixturevalue("cluster") if request.param == "Ray" else None
