import subprocess
import sys

import pytest

from autotune.measure.clock import Clock, OutOfTime
from autotune.measure.timing_lock import TimingLock

HOLD = """
from autotune.measure.timing_lock import *
with Turns(Deadline()).take():
    print(flush=True)
    input()
"""


def test_a_turn_waits_for_another_commands_and_outlives_no_kill():
    clock = Clock()
    turns, pipes = TimingLock(clock), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(OutOfTime), clock.within(0.3), turns.take():
            pass
        other.kill()
    # With no time left, any wait would raise.
    with clock.within(0), turns.take(), turns.take():
        pass
