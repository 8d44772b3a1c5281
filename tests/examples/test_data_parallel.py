"""Two processes, joined on loopback, train as one device does."""

import re
import subprocess
import sys

from tests.support import ROOT


def test_two_processes_equal_one_device(tmp_path):
    command = [sys.executable, ROOT / "examples" / "data_parallel.py", "--steps", "3"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"\d\.\de[-+]\d+", run.stdout)[0]) < 1e-5
    assert (tmp_path / "data_parallel.png").exists()
