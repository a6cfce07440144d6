from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def spark():
    from psembed.pipeline.session import start_spark

    session = start_spark(workers=2)
    yield session
    session.stop()


@pytest.fixture(scope="session")
def data():
    """The folder of public graphs, which the repository may not ship."""
    if not (SHARED / "data").is_dir():
        pytest.skip("the public graphs are not in ../shared/data")
    return SHARED / "data"
