import re
from contextlib import suppress
from fractions import Fraction

import hcl2
from hypothesis import given, settings
from hypothesis import strategies as st

from llmflow.config.diagnostics import ConfigError, Report
from llmflow.config.hcl.parser import parse
from tests.config.support import MINIMAL, load

NAMES = st.sampled_from(["a", "b_2", "lab-nlp", "Model"])
ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "${": "$${", "%{": "%%{"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 10**12) | st.text("ab é#/*{}=", max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
LINE_ENDS = st.sampled_from(["\n", "\n\n", " # a = 1\n", " // }\n", " /* { */\n"])


def parsed(text):
    report = Report("f", text)
    body = parse(text, report)
    assert not report.errors
    return body


def spelled(value, end):
    match value:
        case None | bool():
            return {None: "null", True: "true", False: "false"}[value]
        case list():
            return "[" + f",{end}".join(spelled(item, end) for item in value) + "]"
        case dict():
            return "{" + "".join(f"{key} = {spelled(item, end)}{end}" for key, item in value.items()) + "}"
    return f'"{value}"' if isinstance(value, str) else str(value)


@st.composite
def documents(draw, depth=2):
    end = draw(LINE_ENDS)
    text = "".join(f"{k} = {spelled(v, end)}{end}" for k, v in draw(st.dictionaries(NAMES, VALUES)).items())
    for _ in range(draw(st.integers(0, depth))):
        labels = "".join(f'"{label}" ' for label in draw(st.lists(NAMES, max_size=2)))
        text += f"block {labels}{{{end}{draw(documents(depth - 1))}}}{end}"
    return text


def as_python_hcl2(thing):
    match thing:
        case list():
            return [as_python_hcl2(node.value) for node in thing]
        case dict():
            return {key: as_python_hcl2(node.value) for key, node in thing.items()}
        case None | bool() | str() | Fraction():
            return thing
    result = {each.name: as_python_hcl2(each.node.value) for each in thing.assignments}
    for block in thing.blocks:
        content = as_python_hcl2(block.body)
        for label in reversed(block.labels):
            content = {label.value: content}
        result.setdefault(block.name, []).append(content)
    return result


@settings(max_examples=40)
@given(documents())
def test_agrees_with_python_hcl2(text):
    options = hcl2.SerializationOptions(strip_string_quotes=True, explicit_blocks=False, with_comments=False)
    assert as_python_hcl2(parsed(text)) == hcl2.loads(text, serialization_options=options)


@given(st.text('$%{}"\\\n\run~é😀\u2028'))
def test_any_text_can_be_quoted(text):
    escaped = re.sub(r'[\\"\n\r]|[$%]\{', lambda match: ESCAPES[match[0]], text)
    assert parsed(f'x = "{escaped}"').assignments[0].node.value == text


ARITHMETIC = st.recursive(
    st.sampled_from(["1", "7", "0.1", "2e-3"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*/"), inner).map(" ".join)
        | inner.map("({})".format)
        | inner.map("-{}".format)
    ),
    max_leaves=8,
)


@given(ARITHMETIC)
def test_arithmetic_is_exact(source):
    with suppress(ZeroDivisionError):
        expected = eval(re.sub(r"2e-3|[0-9.]+", r"Fraction('\g<0>')", source), {"Fraction": Fraction})
        assert parsed(f"x = {source}").assignments[0].node.value == expected


PIECES = [*'{}[]()"=,.?:-\\\n', "${", "%{", "~}", "<<E\n", "\nE\n", "/*", "null", "1e9", " x ", "\udcff", "“"]


@given(
    st.lists(st.tuples(st.integers(0, len(MINIMAL)), st.integers(0, 3), st.sampled_from(PIECES)), max_size=5)
)
def test_a_damaged_file_gives_only_diagnostics(edits):
    text = MINIMAL
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    lines = []
    try:
        load(text.encode(errors="surrogateescape"))
    except ConfigError as error:
        lines = str(error).split("\n")
    assert all(
        re.fullmatch(r"g\.hcl:\d+:\d+: [A-Z][\w ]+: .+", line) and line.isprintable() for line in lines
    )
