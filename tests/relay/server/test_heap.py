import platform
import sys

import pytest

from tests.support.relay import LINES, RelayProcess, flow

WITH_STATISTICS = """
import atexit, ctypes, sys
from sluicegate.cli import main
atexit.register(ctypes.CDLL(None).malloc_stats)
del sys.argv[1:4]
main()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these heaps")
def test_what_one_thread_frees_another_can_use(tmp_path):
    text, prefix = (
        flow("f", "http://127.0.0.1:9", more=LINES),
        [sys.executable, "-c", WITH_STATISTICS],
    )
    with RelayProcess(tmp_path, text, prefix=prefix) as relay:
        assert relay.post("f", "a\nb").status == 202
        assert relay.stop() == 0
    assert relay.log.count("Arena ") == 1
