"""Configurations loaded from memory."""

from pathlib import Path

import pytest

from llmflow.config.diagnostics import ConfigError, Invalid
from llmflow.config.load import load_settings

ROOT = Path(__file__).parents[2]
FILES = {"master.key": b"master-secret\n", "vllm.key": b"vllm-secret\n"}

MINIMAL = """\
master_key_file = "master.key"
pool "m" { capacity = 4 }
model "m" {
  key_file = "vllm.key"
  upstream "u" { base_url = "http://u.example" }
}
"""


def load(text, files=None):
    known = FILES | {"g.hcl": text.encode() if isinstance(text, str) else text} | (files or {})

    def read(path, kind):
        if path not in known:
            raise Invalid("does not exist")
        return known[path]

    return load_settings("g.hcl", read)


def settings(text, files=None):
    return load(text, files).settings


def errors(text, files=None):
    with pytest.raises(ConfigError) as caught:
        load(text, files)
    return str(caught.value).split("\n")


def error(text, files=None):
    (only,) = errors(text, files)
    return only


def top(lines):
    """The minimal file, with `lines` from line 1."""
    return f"{lines}\n{MINIMAL}"


def in_model(lines):
    """The minimal file, with `lines` from line 4, inside its model."""
    return MINIMAL.replace('model "m" {\n', f'model "m" {{\n{lines}\n')
