"""The shipped job script under a real Slurm, when the engine never comes up or Slurm does not answer."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import running_slurm
from tests.support.real_vllm import CHECKOUT

pytestmark = pytest.mark.slurm


def test_failed_starts_are_tried_again_after_a_pause_and_then_end_the_chain():
    with tempfile.TemporaryDirectory() as name, running_slurm(Path(name)) as slurm:
        (home := Path(name) / "home").mkdir()
        shutil.chown(home, "nobody")
        script = (CHECKOUT / "deploy/vllm.sbatch").read_text()
        (home / "vllm.sbatch").write_text(script.replace("max_failed_starts=6", "max_failed_starts=3"))
        # With this PATH there is no `llmflow-vllm`, as when the user forgets to activate its environment.
        environment = slurm.environment | {"PATH": os.defpath, "RETRY_SECONDS": "1"}

        subprocess.run(
            ["sbatch", "vllm.sbatch", "--model", "m"], cwd=home, env=environment, user="nobody", check=True
        )

        ended = "nobody FAILED\n" * 3 + "nobody CANCELLED"
        slurm.wait_for(ended, "squeue", "--noheader", "--states=all", "--format=%u %T", "--sort=i")
        assert [path.read_text().splitlines()[-1] for path in sorted(home.glob("slurm-*.out"))] == [
            "the engine did not come up; job 2 tries again in 1 s",
            "the engine did not come up; job 3 tries again in 2 s",
            "3 starts in a row have failed, so the chain ends",
        ]


def failing_once(command, then=""):
    return f'! mkdir {command}-has-failed 2>/dev/null || exit 1\n/usr/bin/{command} "$@" {then}'


# The second `sbatch` fails too, but submits its job, as when only the answer is lost.
UNRELIABLE = {name: failing_once(name) for name in ("squeue", "scontrol", "scancel")} | {
    "sbatch": failing_once("sbatch", then=">/dev/null; exit 1"),
    "llmflow-vllm": 'echo the engine ran; [ "$SLURM_JOB_ID" = 1 ] && exit 1; exit 78',
}


def test_a_chain_outlasts_a_controller_that_fails_commands_and_no_job_is_submitted_twice():
    with tempfile.TemporaryDirectory() as name, running_slurm(Path(name)) as slurm:
        (home := Path(name) / "home").mkdir()
        for command, script in UNRELIABLE.items():
            (home / command).write_text(f"#!/bin/sh\n{script}\n")
            (home / command).chmod(0o755)
        environment = slurm.environment | {"PATH": f"{home}:{os.defpath}", "RETRY_SECONDS": "1"}

        submit = ["/usr/bin/sbatch", CHECKOUT / "deploy/vllm.sbatch", "--model", "m"]
        subprocess.run(submit, cwd=home, env=environment, check=True)

        # The first job postpones its successor. The second is refused, and so cancels the third.
        ended = "FAILED (null)\nFAILED failed_starts=1\nCANCELLED (null)"
        slurm.wait_for(ended, "squeue", "--noheader", "--states=all", "--format=%T %k", "--sort=i")
        assert ["the engine ran" in path.read_text() for path in home.glob("slurm-*.out")] == [True, True]
