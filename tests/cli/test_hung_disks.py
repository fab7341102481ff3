"""What ends a gateway whose own deadlines cannot, because the event loop or a thread waits for a disk."""

import json
import socket
import sys
import uuid

import httpx
import pytest

from tests.support.command import serving, write_site
from tests.support.gateway import CHAT

# The command, on an NFS mount whose writes hang once a file named "hang" exists.
ON_A_BAD_DISK = """
import os, pathlib, threading
from llmflow import cli, daemon
from llmflow.store.db import file_systems, sqlite
file_systems.MOUNTS, daemon.STOP_SECONDS, write = pathlib.Path("mounts"), 0.2, os.write
def hanging(descriptor, data):
    if b"request_id" in data and os.path.exists("hang"):
        print("hung", flush=True)
        threading.Event().wait()
    return write(descriptor, data)
os.write = hanging
sqlite.SqliteDatabase.close = lambda self: os.path.exists(self.settings.path) and threading.Event().wait()
cli.main()
"""


@pytest.fixture
def url():
    """Of a port of our own, where nothing answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def serving_badly(folder, url):
    write_site(folder, url, extra='shutdown_grace = "10ms"')
    (folder / "mounts").write_text(f"/dev/sda1 / ext4 rw 0 0\nfiler:/home {folder} nfs4 rw 0 0\n")
    return serving(folder, command=(sys.executable, "-c", ON_A_BAD_DISK))


def test_a_network_disk_is_warned_of_and_a_stop_that_hangs_ends_all_the_same(tmp_path, url):
    with serving_badly(tmp_path, url) as gateway:
        status, log = gateway.stop()

    unsafe = [line["cause"] for line in log if line["msg"].startswith("records are not safe")]
    assert [each.partition("gateway.db")[2].split(",")[0] for each in unsafe] == [
        " is on nfs4",
        ".spool is on nfs4",
    ]
    assert (status, log[-1]["msg"].startswith("the stop has hung")) == (1, True)


def test_systemds_watchdog_is_fed_until_a_write_hangs(tmp_path, url, monkeypatch):
    name = uuid.uuid4().hex
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + name)
    monkeypatch.setenv("WATCHDOG_USEC", "80000")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("\0" + name)
        systemd.settimeout(60)
        with serving_badly(tmp_path, url) as gateway, socket.create_connection(address(gateway)) as client:
            assert systemd.recv(4096).startswith(b"READY=1")
            assert [systemd.recv(4096) for _ in range(3)] == [b"WATCHDOG=1"] * 3

            (tmp_path / "hang").touch()
            body = json.dumps(CHAT)
            head = f"Host: x\r\nAuthorization: Bearer {gateway.new_key()}\r\nContent-Length: {len(body)}"
            client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            assert gateway.process.stdout.readline() == "hung\n"

            systemd.settimeout(0.2)
            with pytest.raises(TimeoutError):
                [systemd.recv(4096) for _ in range(1000)]  # more than the socket can have queued


def address(gateway):
    url = httpx.URL(gateway.url)
    return url.host, url.port
