"""The manual's tables say what the code does."""

import re
from pathlib import Path

import pytest

from llmflow.dialects.openai import REMOVED_FIELDS

ROOT = Path(__file__).parents[1]


def test_the_removed_fields():
    page = (ROOT / "docs/client-api.md").read_text()

    table = page.split("These fields are removed:")[1].split("\n\n")[1]

    assert dict(re.findall(r"^\| `(\w+)` \| (.+) \|$", table, re.MULTILINE)) == REMOVED_FIELDS


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
