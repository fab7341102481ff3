"""docs/configuration.md says what the code does."""

import re

import pytest

from llmflow.config.schema import GATEWAY
from tests.config.support import ROOT, errors, settings

PAGE = (ROOT / "docs/configuration.md").read_text()
SAMPLE = re.search(r"```hcl\n(.*?)```", PAGE, re.DOTALL)[1]
SECRETS = {"/etc/llmflow/master.key": b"a", "/etc/llmflow/vllm.key": b"b"}

# Every block that has defaults, with a mark where one can be written.
SKELETON = """
master_key_file = "master.key"
<>
store { <store> }
limits { <limits> }
fairshare { <fairshare> }
health { <health> }
org o {
  <org>
  share = 1
  team t { <org.team> }
}
pool m {
  <pool>
  capacity = 1
}
model m {
  <model>
  key_file = "vllm.key"
  cost { <model.cost> }
  upstream u { base_url = "http://u.example" }
}
"""


def documented():
    """{heading: {attribute: (type, default)}}"""
    sections = PAGE.split("\n## Reference\n")[1].split("\n### ")[1:]
    row = re.compile(r"^\| `(\w+)` \| (.+?) \| (.+?) \|", re.MULTILINE)
    return {
        section.split("\n")[0]: {name: (kind, default) for name, kind, default in row.findall(section)}
        for section in sections
    }


def blocks(schema=GATEWAY, path=""):
    label = ' "name"' if schema.label else ""
    yield f"`{path}{label}`" if path else "Top level", path, schema
    for name, child in schema.blocks.items():
        yield from blocks(child, f"{path}.{name}".lstrip("."))


def test_every_block_has_a_section():
    assert list(documented()) == [heading for heading, _, _ in blocks()]


@pytest.mark.parametrize(("heading", "path", "schema"), list(blocks()), ids=[path for _, path, _ in blocks()])
def test_names_types_and_defaults(heading, path, schema):
    rows = documented()[heading]
    assert list(rows) == list(schema.attributes)
    for name, attribute in schema.attributes.items():
        kind, default = rows[name]
        assert kind == attribute.kind.description
        assert default.startswith("required") == attribute.required
        if default.startswith("`"):
            assert f"<{path}>" in SKELETON
            explicit = SKELETON.replace(f"<{path}>", f"{name} = {default.strip('`')}")
            assert settings(re.sub("<.*>", "", explicit)) == settings(re.sub("<.*>", "", SKELETON))


def test_the_sample_loads():
    assert settings(SAMPLE, SECRETS).pools["qwen"].capacity == 64


def test_the_sample_errors_are_real():
    shown = [
        line.replace("gateway.hcl", "g.hcl") for line in re.findall(r"^gateway\.hcl:.*", PAGE, re.MULTILINE)
    ]
    assert errors(SAMPLE.replace("capacity", "capacty"), {"/etc/llmflow/master.key": b"a"}) == shown
