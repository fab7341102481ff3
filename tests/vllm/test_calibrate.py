"""`calibrate` finds what a real vLLM was started with."""

import asyncio
import json

from tests.support.command import run, write_site


async def test_it_finds_the_slots(real_chat, tmp_path):
    write_site(tmp_path, real_chat.url, real_chat.key, real_chat.model)
    await real_chat.until_idle()
    shape = ["--prompt-tokens", "32", "--output-tokens", "16"]

    done = await asyncio.to_thread(run, "calibrate", "-c", "gateway.hcl", "--json", *shape, cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    [engine] = found["engines"]
    assert (found["capacity"], engine["bound"]) == (real_chat.slots, "slots")
    assert 32 < found["seat_tokens"] < engine["kv_tokens"] / real_chat.slots
    await real_chat.until_idle()
