"""`serve` keeps large libraries that it does not need out of its memory."""

import os
import subprocess
import sys

CONFIG = """
listen          = "127.0.0.1:0"
master_key_file = "key"
store {
  kind = "sqlite"
  path = "gateway.db"
}
org "A" { share = 1 }
pool "m" { capacity = 4 }
model "m" {
  registration {
    token_file      = "token"
    networks        = ["127.0.0.0/8"]
    engine_capacity = 4
  }
  key_file = "key"
}
"""
SERVE = """
import atexit, sys
from llmflow.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


def test_a_first_start_without_tls_loads_neither_alembic_nor_cryptography(tmp_path):
    (tmp_path / "gateway.hcl").write_text(CONFIG)
    for secret in "key", "token":
        (tmp_path / secret).write_text(os.urandom(16).hex())
    command = [sys.executable, "-c", SERVE, "serve", "-c", "gateway.hcl"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as gateway:
        assert gateway.stdout.readline().startswith("listening on")
        gateway.terminate()
        loaded = set(gateway.stdout.read().split())

    assert "sqlalchemy" in loaded
    assert not loaded & {"alembic", "cryptography"}
