"""What stands in for a language model: a tokeniser of words, filler to answer with, and made-up vectors."""

import math
import random
import re

from llmflow.simulation.errors import bad_value

_TOKEN = re.compile(r"\w{1,16}|\S")
_SURROGATE = re.compile("[\ud800-\udfff]")
_FILLER = re.findall(
    r" \S+", " This answer is simulated: no model has read the prompt, and each word is one token."
)


def tokenize(text: str) -> list[str]:
    if _SURROGATE.search(text):
        raise bad_value("The text has a lone surrogate, which the tokeniser cannot read.")
    return _TOKEN.findall(text)


def filler(start: int, stop: int) -> str:
    """The text of output tokens `start` up to `stop`, the same in every answer."""
    text = "".join([_FILLER[position % len(_FILLER)] for position in range(start, stop)])
    return text if start else text.lstrip()


def embed(prompt: list[str] | list[int], size: int) -> list[float]:
    """A unit vector that depends on the prompt alone, and means nothing."""
    generator = random.Random(repr(prompt))
    vector = [generator.random() - 0.5 for _ in range(size)]
    norm = math.hypot(*vector)
    return [value / norm for value in vector]
