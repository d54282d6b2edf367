import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from examples import many_hosts


def test_two_processes_give_one_devices_answers():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.many_hosts", address, "--processes=2"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"JAX_PLATFORMS": "cpu"}}
    processes = [
        subprocess.Popen([*command, f"--number={n}"], stdout=subprocess.PIPE, text=True, **options)
        for n in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]

    X, y = map(np.concatenate, zip(many_hosts.rows_of(0), many_hosts.rows_of(1), strict=True))
    expected = many_hosts.answers(X, y, many_hosts.rows_of(99, 5)[0])
    for output in outputs:
        found = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        assert_array_equal(found["knn"], expected["knn"])
        assert_allclose(found["basis"], expected["basis"], atol=1e-3)
        assert_allclose(found["svc"], expected["svc"], atol=1e-3)
