import subprocess
import sys

import pytest

from autotune.measure.clock import Clock, OutOfTime
from autotune.measure.timing_lock import TimingLock

HOLD = """
from autotune.measure.timing_lock import *
with TimingLock(Clock()).take():
    print(flush=True)
    input()
"""


def test_the_lock_waits_for_another_command_until_it_is_killed():
    clock = Clock()
    lock, pipes = TimingLock(clock), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(OutOfTime), clock.within(0.3), lock.take():
            pass
        other.kill()
    # With no time left, any wait would raise.
    with clock.within(0), lock.take(), lock.take():
        pass
