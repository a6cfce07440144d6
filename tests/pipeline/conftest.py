import logging
import signal

import pytest
from click.testing import CliRunner

from psembed.pipeline.cli import main


@pytest.fixture
def offline():
    """The command, in this process. Returns its result, after checking its exit code."""
    handler = signal.getsignal(signal.SIGTERM)

    def invoke(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    yield invoke
    signal.signal(signal.SIGTERM, handler)
    logger = logging.getLogger("psembed")
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def psembed(offline, spark, standing):
    """The command on the Spark session and the tier that the tests share."""
    return lambda *arguments, code=0: offline(*arguments, "--ps", standing.address, code=code)
