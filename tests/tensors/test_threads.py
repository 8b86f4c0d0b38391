import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from tdebug.tensors.threads import main_frame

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


def test_reading_frames_keeps_no_tensor_alive():
    def step():
        gradient = torch.ones(3)
        reader = threading.Thread(target=main_frame)
        reader.start()
        reader.join()
        return weakref.ref(gradient)

    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # The collector counts as on, but does not run.
    try:
        assert step()() is None
    finally:
        gc.set_threshold(*thresholds)
