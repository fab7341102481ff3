"""Starts real vLLM servers from the environment that scripts/test-vllm installs.

That script reads the names of the weights from here, so only the standard library may be imported.
"""

import ctypes
import json
import os
import re
import signal
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.ports import free_port

CHAT_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_WEIGHTS = "sentence-transformers/all-MiniLM-L6-v2"
# The files are named because a mirror of the hub can serve a model's files without being able to list them.
_COMMON_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
FILES = {
    CHAT_WEIGHTS: [*_COMMON_FILES, "generation_config.json"],
    EMBEDDING_WEIGHTS: [*_COMMON_FILES, "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"],
}

KEY = "test-key"
SLOTS = 4
START_SECONDS = 600  # mostly imports: under a minute on an idle machine

CHECKOUT = Path(__file__).parents[2]
PYTHON = Path(os.environ.get("LLMFLOW_TEST_VLLM_PYTHON") or CHECKOUT / ".venv-vllm/bin/python")

COMMON_FLAGS = (
    f"--host 127.0.0.1 --api-key {KEY} --dtype float32 --enforce-eager --max-num-seqs {SLOTS}"
    " --scheduling-policy priority"
    # On a GPU, vLLM starts only if this much of the card is free, even when told the cache's size.
    " --gpu-memory-utilization 0.1"
)
# The CPU's default block of 128 tokens would hide the prefix cache from short prompts.
CHAT_FLAGS = (
    f"--model {CHAT_WEIGHTS} --served-model-name smol --max-model-len 2048 --block-size 32"
    " --kv-cache-memory-bytes 512M --enable-prompt-tokens-details"
)
EMBEDDING_FLAGS = (
    f"--model {EMBEDDING_WEIGHTS} --served-model-name minilm --runner pooling --kv-cache-memory-bytes 64M"
)
PLUGIN_FLAGS = "--scheduler-cls llmflow_vllm.Scheduler"
# vLLM's own preemption, on a cache of 1,024 tokens, which a few short prompts fill. vLLM keeps one block.
PREEMPTION_SLOTS, PREEMPTION_BLOCKS, PREEMPTION_CHUNK = 8, 32, 64
PREEMPTION_FLAGS = (
    f"--no-scheduler-reserve-full-isl --long-prefill-token-threshold {PREEMPTION_CHUNK} --max-model-len 1024"
    f" --max-num-seqs {PREEMPTION_SLOTS} --num-gpu-blocks-override {PREEMPTION_BLOCKS + 1}"
)

ENVIRONMENT = {
    # Talk to nothing outside this machine.
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # One thread, which leaves the other cores to the gateway and its clients.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # On a GPU, attention would round float32 to TF32, and recomputing a request could change its text.
    "TRITON_F32_DEFAULT": "ieee",
    # Start sooner: no separate worker process, and bytecode kept between runs.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}


class VllmProcess:
    """Starts when it is made, so that several can start side by side. A later flag beats an earlier."""

    def __init__(self, flags, log, asynchronous=False, rust=False):
        if not PYTHON.exists():
            raise RuntimeError("vLLM is not installed: run scripts/test-vllm")
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        # `vllm serve` looks for a distribution named vllm, which the CPU build is not.
        program = ["-m", "vllm.entrypoints.launchers.api_server.entry"]
        if asynchronous:
            program = ["-P", Path(__file__).with_name("async_vllm.py")]
        environment = os.environ | ENVIRONMENT
        if rust or "--data-parallel-size" in flags:
            program = ["-m", "vllm.entrypoints.cli.main", "serve"]
            _prepare_serve_command(log.parent)
        if rust:
            environment |= _fetch_rust_front_end()
        command = [PYTHON, *program, "--port", str(port)]
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [*command, *COMMON_FLAGS.split(), *flags.split()],
                env=environment,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=_end_with_parent,
            )

    def wait_until_ready(self):
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                _get(f"{self.url}/health")
                return
            time.sleep(0.25)
        raise RuntimeError(f"vLLM did not start. The end of {self.log}:\n{self.log_tail()}")

    def log_tail(self):
        lines = self.log.read_text(errors="replace").splitlines()
        return "\n".join([line for line in lines if "GET /metrics" not in line][-40:])

    def stop(self):
        """End the server and its engine process. After SIGTERM alone it may wait on a stream for ever."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextmanager
def chat_server(log, *, plugin=False, asynchronous=False, rust=False, flags=""):
    """A chat server in float32, ready to answer. `flags` override the usual ones."""
    process = VllmProcess(f"{CHAT_FLAGS} {PLUGIN_FLAGS if plugin else ''} {flags}", log, asynchronous, rust)
    try:
        process.wait_until_ready()
        yield process
    finally:
        process.stop()


def served_model(url, key):
    return json.loads(_get(f"{url}/v1/models", key))["data"][0]["id"]


def _release():
    return re.search(r"^vllm-cpu==(.+)", (CHECKOUT / "requirements-vllm.txt").read_text(), re.MULTILINE)[1]


def _prepare_serve_command(working_folder):
    """Only `vllm serve` starts the Rust front end or several API servers, and it looks for "vllm"."""
    metadata = working_folder / f"vllm-{_release()}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Name: vllm\nVersion: {_release()}+cpu\n")


def _fetch_rust_front_end():
    """Return the variables that select the Rust front end, which only the official wheel has."""
    release = _release()
    subprocess.run([CHECKOUT / "scripts/fetch-vllm-release", release], check=True)
    binary = CHECKOUT / f".cache/vllm-{release}/vllm/vllm-rs"
    return {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": str(binary)}


def _get(url, key=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxies.open(request, timeout=10) as response:
        return response.read()


def _end_with_parent():
    """A test run that is killed gets no chance to stop its servers."""
    set_parent_death_signal = 1  # PR_SET_PDEATHSIG
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)
