"""A run's folders stay psembed's to clear, whatever Spark's tasks write after a failure."""

import pytest

from psembed import InputError, TierError
from psembed.runs.layout import Run
from psembed.runs.locks import claimed
from psembed.runs.storage import DiskLocation


def fail(run, error, begun=None):
    with claimed(run):
        if begun:
            begun.make_folder()
        raise error


@pytest.mark.parametrize("where", ["runs/night/embeddings", "checkpoints/night/rows-1"])
@pytest.mark.parametrize(("error", "begun"), [(KeyboardInterrupt, False), (KeyboardInterrupt, True), (TierError, True)])
def test_a_late_write_does_not_block_the_retry(tmp_path, where, error, begun):
    run, folder = Run(DiskLocation(tmp_path), "night"), DiskLocation(tmp_path / where)
    with pytest.raises(error):
        fail(run, error, begun and folder)
    (folder / "_temporary").make_folder()
    with claimed(run) as claim:
        assert claim.held()


def test_a_failure_before_any_write_leaves_nothing(tmp_path):
    with pytest.raises(InputError):
        fail(Run(DiskLocation(tmp_path), "night"), InputError)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["checkpoints", "leases"]
