import os

import pytest

from psembed import Tables
from psembed.psserver.launcher import LocalTier

PLUGIN = """
import numpy as np

def largest(values, state, pushed, *, cap=np.inf):
    np.maximum(values, np.minimum(pushed, cap), out=values)
    state += 1

def fussy(values, state, pushed):
    values += pushed
    if pushed.max() == 13:
        raise RuntimeError("not thirteen")
"""


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """Two servers, with a package of update functions that this process cannot import."""
    site = tmp_path_factory.mktemp("site")
    (site / "my_updates.py").write_text(PLUGIN)
    (info := site / "my_updates-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-updates\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[psembed.updates]\nlargest = my_updates:largest\nfussy = my_updates:fussy\nbroken = my_updates:missing\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        local = LocalTier(2, restart=False, threads=16)
    with local:
        local.wait_until_ready()
        yield local


@pytest.fixture
def tables(servers):
    with Tables(servers.address, timeout=20) as connection:
        yield connection
