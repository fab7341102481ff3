"""Runs scheduler_cases.py in vLLM's environment."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support import real_vllm


@pytest.mark.real_vllm
def test_the_plugin_in_vllms_own_scheduler():
    run = subprocess.run(
        [real_vllm.PYTHON, "-m", "unittest", "--buffer", "tests.vllm.scheduler_cases"],
        cwd=Path(__file__).parents[2],
        env=os.environ | real_vllm.ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Ran 0 tests" not in run.stderr
