"""The operator's guide, and then backup, restore and upgrade, as their pages have them."""

import csv
import re
import ssl
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest
import trustme

from llmflow.simulation.server import EngineSettings
from tests.cli.test_install import wheel
from tests.deploy.machine import Machine, commands
from tests.support.engines import simulated_engine
from tests.support.gateway import bearer
from tests.support.ports import free_port

pytestmark = pytest.mark.install

ENGINE = EngineSettings(model="llama", api_key="vllm-secret", slots=64, step_seconds=0.02, answer_tokens=5)
CHAT = {"model": "llama", "messages": [{"role": "user", "content": "Hello"}]}


class Site:
    """What the guide's reader has at the start."""

    async def set_up(self, stack):
        self.engines = [await stack.enter_async_context(simulated_engine(ENGINE)) for _ in range(3)]
        public, admin = free_port(), free_port()
        self.public, self.admin = f"https://localhost:{public}", f"https://localhost:{admin}"
        addresses = {f"node{n}:8000": e.url.removeprefix("http://") for n, e in enumerate(self.engines, 1)}
        addresses |= {
            "https://gateway.example.org:8443": self.public,
            " :8443": f" 127.0.0.1:{public}",
            " :8444": f" 127.0.0.1:{admin}",
        }
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # pytest's is closed to other users
        self.machine = Machine(root, addresses, root / "authority.pem")
        stack.callback(self.machine.power_off)

        work, authority = self.machine.work, trustme.CA()
        certificate = authority.issue_cert("localhost")
        authority.cert_pem.write_to_path(root / "authority.pem")
        certificate.cert_chain_pems[0].write_to_path(work / "cert.pem")
        certificate.private_key_pem.write_to_path(work / "key.pem")
        (work / "vllm-key.txt").write_text(ENGINE.api_key + "\n")
        built = wheel(root / "dist")
        built.rename(work / built.name)
        trust = ssl.create_default_context(cafile=root / "authority.pem")
        self.http = await stack.enter_async_context(
            httpx.AsyncClient(verify=trust, trust_env=False, timeout=60)
        )

    async def call(self, method, path, **options):
        master_key = (self.machine.root / "etc/llmflow/master.key").read_text().strip()
        answer = await self.http.request(method, self.admin + path, headers=bearer(master_key), **options)
        return answer.raise_for_status().json()

    async def chat(self, key):
        answer = await self.http.post(self.public + "/v1/chat/completions", json=CHAT, headers=bearer(key))
        return answer.status_code


@pytest.fixture
async def site():
    async with AsyncExitStack() as stack:
        await (site := Site()).set_up(stack)
        yield site


async def test_from_an_empty_machine_to_production_and_on(site):
    machine = site.machine

    printed = await machine.run(commands("start/install.md", r"\d\. [^\n]*") + 'echo "key $key"')

    key = re.search(r"key (\S+)\n\Z", printed)[1]
    assert printed.count("it schedules by priority") == 2 + 3
    assert '"object":"chat.completion"' in printed
    [row] = csv.DictReader((machine.work / "usage.csv").read_text().splitlines())
    assert (row["team"], row["requests"], row["completion_tokens"]) == ("linguistics", "1", "5")
    token = (machine.root / "etc/llmflow/metrics.token").read_text().strip()
    metrics = (await site.http.get(site.admin + "/metrics", headers=bearer(token))).text
    assert 'llmflow_reserved{org="institute",pool="llama"} 36.0' in metrics  # of the new capacity
    assert f'upstream="{site.engines[2].url}"' in metrics
    assert machine.log.count('"started"') == 1

    backed_up = await machine.run(commands("operate/deployment.md", "Backup") + 'echo "$backup"')
    later = (await site.call("POST", "/admin/keys", json={"team": "genomics"}))["key"]
    assert await site.chat(later) == 200
    await machine.run(f"backup={backed_up.split()[-1]!r}\n" + commands("operate/deployment.md", "Restore"))
    assert (await site.chat(key), await site.chat(later)) == (200, 401)

    await machine.run(commands("operate/deployment.md", "Upgrading"))
    assert await site.chat(key) == 200
    await machine.run("systemctl stop llmflow-gateway\n" + commands("start/install.md", r"7\. [^\n]*"))
    [row] = csv.DictReader((machine.work / "usage.csv").read_text().splitlines())
    assert (row["team"], row["requests"]) == ("linguistics", "3")
