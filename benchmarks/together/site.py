"""The processes, and the balancer that can stand before them."""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.speed.processes import START_SECONDS, Failed, free_port
from tests.faults.site import MASTER_KEY, call
from tests.support import proxies
from tests.support.postgres import PostgresServer
from tests.support.valkey import ValkeyServer

DEPLOY = Path(__file__).parents[2] / "deploy"
_GATEWAY = """
listen = "127.0.0.1:%(port)d"
master_key_file = "key"
auth_failures_per_minute = 0
store {
  kind = "postgres"
  dsn_file = "dsn"
  spool_dir = "spool-%(port)d"
}
"""
_REPLICAS = 'replicas { url_file = "valkey" }\n'
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events { worker_connections 4096; }
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  include balancer;
}
"""


def until(what, condition):
    deadline = time.monotonic() + START_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise Failed(f"waited in vain until {what}")
        time.sleep(0.02)


class Site(ExitStack):
    def __init__(self, gateways, shared, configuration):
        """Without `shared`, they have one database and no `replicas` block."""
        super().__init__()
        self.ports = [free_port() for _ in range(gateways)]
        self.processes = {}
        self._configuration = configuration + (_REPLICAS if shared else "")

    def prepare(self):
        """From the main thread, whose end the servers do not outlive."""
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="llmflow-replicas-")))
        postgres = self.enter_context(PostgresServer())
        self.valkey = self.enter_context(ValkeyServer(free_port()))
        files = {"key": MASTER_KEY, "dsn": self.enter_context(postgres.database()), "valkey": self.valkey.url}
        files |= {f"{port}.hcl": _GATEWAY % {"port": port} + self._configuration for port in self.ports}
        for name, text in files.items():
            (self.folder / name).write_text(text)

    def start(self):
        """Together, on an empty database."""
        for port in self.ports:
            self._serve(port)
        for port in self.ports:
            self._until_healthy(port)

    def restart(self, port):
        """Returns its exit status."""
        self.processes[port].terminate()
        status = self.processes[port].wait()
        self._serve(port)
        self._until_healthy(port)
        return status

    def log(self):
        return (self.folder / "log").read_text()

    @contextmanager
    def balancer(self, name):
        """With the file in deploy/, of which only the addresses are changed. Yields its port."""
        port, file = free_port(), {"nginx": "nginx.conf", "haproxy": "haproxy.cfg"}[name]
        text = (DEPLOY / file).read_text()
        for number, ours in enumerate(self.ports, 1):
            text = text.replace(f"10.0.0.{number}:8080", f"127.0.0.1:{ours}")
        text = text.replace("listen 80;", f"listen 127.0.0.1:{port};").replace(":80\n", f"127.0.0.1:{port}\n")
        (self.folder / "balancer").write_text(text)
        (self.folder / "nginx.conf").write_text(_NGINX)
        options = {
            "nginx": ["-p", self.folder, "-e", "stderr", "-c", "nginx.conf"],
            "haproxy": ["-db", "-f", self.folder / "balancer"],
        }
        with proxies.running(name, *options[name], port=port, log=self.folder / f"{name}.log"):
            until(f"{name} relays", lambda: call(port, "/healthz"))
            yield port

    def _serve(self, port):
        self.processes[port] = self._run(sys.executable, "-m", "llmflow", "serve", "-c", f"{port}.hcl")

    def _until_healthy(self, port):
        until("a gateway is healthy", lambda: self._alive(self.processes[port]) and call(port, "/healthz"))

    def _alive(self, process):
        if process.poll() is not None:
            raise Failed(f"{process.args[0]} has exited:\n{self.log()[-2000:]}")
        return True

    def _run(self, *command):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
