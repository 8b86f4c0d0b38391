import subprocess
import sys

import pytest

# Freeing a `threading.local` takes the lock that is held while the frames are read.
READS_AMID_GARBAGE = """
import gc, sys, threading
from tdebug.tensors.threads import main_frame

collecting = sys.argv[1] == "True"
if not collecting:
    gc.disable()
for threshold in range(1, 30):
    gc.set_threshold(threshold)
    for _ in range(100):
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        assert main_frame().f_code.co_name == "current_frames"
        assert gc.isenabled() == collecting
"""


@pytest.mark.parametrize("collecting", [True, False])
def test_reading_frames_cannot_hang_the_process_and_leaves_the_collector_as_it_was(collecting):
    assert subprocess.run([sys.executable, "-c", READS_AMID_GARBAGE, str(collecting)], timeout=60).returncode == 0
