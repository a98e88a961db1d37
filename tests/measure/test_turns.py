import subprocess
import sys

import pytest

from autotune.measure.deadline import Deadline, OutOfTime
from autotune.measure.turns import Turns

HOLD = """
from autotune.measure.turns import *
with Turns(Deadline()).take():
    print(flush=True)
    input()
"""


def test_a_turn_waits_for_another_commands_and_outlives_no_kill():
    deadline = Deadline()
    turns, pipes = Turns(deadline), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(OutOfTime), deadline.within(0.3), turns.take():
            pass
        other.kill()
    # With no time left, any wait would raise.
    with deadline.within(0), turns.take(), turns.take():
        pass
