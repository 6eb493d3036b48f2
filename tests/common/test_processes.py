import os
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, pathlib, torch
from univfast.common import processes

def count():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    print(sum("gloo" in name.read_text() for name in names))

atexit.register(count)
processes._initialize("gloo")
torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))(torch.ones(2)).sum().backward()
count()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_thread_of_the_group_outlives_python():
    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    environment = os.environ | alone | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    during, at_exit = map(int, output.split())
    assert during > at_exit == 0
