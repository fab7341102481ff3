"""`serve` keeps large libraries that it does not need out of its memory."""

import socket
import subprocess
import sys

from tests.support.command import write_site

SERVE = """
import atexit, sys
from llmflow.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def test_a_first_start_without_tls_loads_neither_alembic_nor_cryptography(tmp_path):
    command = [sys.executable, "-c", SERVE, "serve", "-c", "gateway.hcl"]
    with socket.socket() as engine:  # a port of our own, where nothing answers
        engine.bind(("127.0.0.1", 0))
        write_site(tmp_path, f"http://127.0.0.1:{engine.getsockname()[1]}")
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as gateway:
            assert gateway.stdout.readline().startswith("listening on")
            gateway.terminate()
            loaded = set(gateway.stdout.read().split())

    assert "sqlalchemy" in loaded
    assert not loaded & {"alembic", "cryptography"}
