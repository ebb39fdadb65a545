"""Each small input in the shared folder of cases gives the result that its own check asks for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "least"), [("cases", 29), ("cases/parts", 10)])
def test_every_case_passes_its_check(shared, folder, least):
    checks = sorted((shared / folder).glob("*/check.sh"))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    runs = [subprocess.run(["bash", c], env=env, capture_output=True, text=True) for c in checks]
    assert len(runs) >= least
    assert [(run.args[1].parent.name, run.stdout) for run in runs if run.returncode] == []
