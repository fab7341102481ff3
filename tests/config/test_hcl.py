from fractions import Fraction

import pytest

from llmflow.config.diagnostics import Report
from llmflow.config.hcl.parser import parse


def read(text):
    report = Report("f", text)
    body = parse(text, report)
    return body, [f"{d.line}:{d.column} {d.summary}" for d in sorted(report.errors)]


def plain(value):
    if isinstance(value, list):
        return [plain(node.value) for node in value]
    if isinstance(value, dict):
        return {key: plain(node.value) for key, node in value.items()}
    return value


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("0.1 + 0.2", Fraction(3, 10)),
        ("2e-3", Fraction(1, 500)),
        ("1 + 2 * 3 - 4 / 8", Fraction(13, 2)),
        ("10 - 3 - 2", Fraction(5)),
        ("(1 +\n 2) * -3", Fraction(-9)),
        ("-7 % 3", Fraction(-1)),
        ('"2" * "3"', Fraction(6)),
        ("1 < 2 == 2 >= 3", False),
        ("true || false && false", True),
        ('!"false"', True),
        ('1 == "1"', False),
        ("[1] == [true]", False),
        ("{ a = [1] } == { a = [1.0] }", True),
        ("null != null", False),
        ("false ? 1 : true ? 2 : 3", Fraction(2)),
        ('true ? 1 : "a"', "1"),
        ("false ? 1 : null", None),
        ("[\n 1, # one\n 2,\n]", [1, 2]),
        ('{ a = 1, "b c" : 2\n (1 + 1) = 3\n lab-a = 4 }', {"a": 1, "b c": 2, "2": 3, "lab-a": 4}),
        ('["a", "b"][1]', "b"),
        ('["a", "b"].0', "a"),
        ('{ a = { b = "c" } }.a["b"]', "c"),
        ('"${1 + 1}"', Fraction(2)),
        ('"n${1 / 4}-${true}-${"x${100}"}"', "n0.25-true-x100"),
        ('"a ${~ "b" ~} c"', "abc"),
        ('"${{ a = "}" }.a}!"', "}!"),
        ('"%{ if 1 > 2 }a%{ else }b%{ if true }c%{ endif }%{ endif }d"', "bcd"),
        ('"$${"', "${"),
        ('"%%{ x"', "%{ x"),
        ('"$${x} 5$ 5% $$ %% {}"', "${x} 5$ 5% $$ %% {}"),
        (r'"\n\t\"\\\u00e9\U0001F600"', '\n\t"\\é😀'),
        ('"# // /* kept"', "# // /* kept"),
        ("/* a\n b */ 1 // c", Fraction(1)),
        ('<<END\n a\\n "${1 + 1}" $${\nEND', ' a\\n "2" ${\n'),
        ("<<-END\n    a\n\n      ${1}\n    ENDING\n  END", "a\n\n  1\nENDING\n"),
        ("<<-END\n  a\n${1}\nEND", "  a\n1\n"),
        ("<<END\nEND", ""),
    ],
)
def test_constant_expressions(source, expected):
    body, errors = read(f"x = {source}")
    value = plain(body.assignments[0].node.value)
    assert (errors, value, type(value)) == ([], expected, type(expected))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x = env.HOME", "1:5 Variables not allowed"),
        ('x = "a${b}"', "1:9 Variables not allowed"),
        ("x = true ? 1 : y", "1:16 Variables not allowed"),
        ("x = [for a in [1] : a]", "1:6 Variables not allowed"),
        ('x = "%{ for a in [1] }%{ endfor }"', "1:6 Variables not allowed"),
        ('x = 1 + file("other")', "1:9 Function calls not allowed"),
        ("x = a::b()", "1:5 Function calls not allowed"),
        ("x = 1 / 0", "1:5 Invalid operand"),
        ("x = 1 % 0", "1:5 Invalid operand"),
        ("x = true + 1", "1:5 Invalid operand"),
        ("x = 1 ? 2 : 3", "1:5 Invalid conditional"),
        ("x = true ? 1 : false", "1:5 Invalid conditional"),
        ("x = [1][-1]", "1:5 Invalid index"),
        ("x = { a = 1 }.b", "1:5 Invalid index"),
        ("x = { a = 1, a = 2 }", "1:14 Duplicate key"),
        ('x = "a${null}"', "1:9 Invalid template"),
        ('x = "${"', "1:8 Unterminated string"),
        ('x = "%{ x }"', "1:6 Invalid template directive"),
        ('x = "%{ if true }"', "1:6 Invalid template directive"),
        (r'x = "C:\keys"', "1:8 Invalid escape sequence"),
        (r'x = "\ud800"', "1:6 Invalid escape sequence"),
        ("x = “http://a”", "1:5 Invalid quotation mark"),
        ("x = 'a'", "1:5 Invalid quotation mark"),
        ("```hcl", "1:1 Markdown code fence"),
        ("x = 1;", "1:6 Invalid character"),
        ("x = \N{ARABIC-INDIC DIGIT ONE}", "1:5 Invalid character"),
        ("x = 30s", "1:5 Invalid number"),
        ("x = 0,5", "1:6 Missing newline"),
        ("x = 1 y = 2", "1:7 Missing newline"),
        ("x =", "1:4 Invalid expression"),
        ("x = [1 2]", "1:8 Missing separator"),
        ("x: 1", "1:2 Attribute or block expected"),
        ('a "${1}" {}', "1:3 Invalid block label"),
        ("a {\n b {\n}", "1:3 Unclosed block"),
        ("a {}\n}", "2:1 Unexpected closing brace"),
        ("x = 1 /* y", "1:7 Unterminated comment"),
        ("x = <<END\ny", "1:5 Unterminated heredoc"),
    ],
)
def test_errors_have_a_position(text, expected):
    assert read(text)[1] == [expected]


def test_blocks_and_labels():
    body, errors = read('a "b c" d-e { x = 1 }\nf {\n  g {}\n}')
    first, second = body.blocks
    assert errors == []
    assert [label.value for label in first.labels] == ["b c", "d-e"]
    assert first.body.assignments[0].node.value == 1
    assert second.body.blocks[0].name == "g"


def test_reading_goes_on_after_a_syntax_error():
    body, errors = read(
        'a = [1,\n  2 3,\n]\nb = (1\nc { d = "open }\ne {\n  f = = 1\n  g = { h\n  }\n  i = 1\n}\nj = 2\n'
    )
    assert errors == [
        "2:5 Missing separator",
        "5:1 Unbalanced brackets",
        "5:9 Unterminated string",
        "7:7 Invalid expression",
        "8:9 Variables not allowed",
        "8:10 Missing separator",
    ]
    assert [a.name for a in body.assignments + body.blocks[1].body.assignments] == ["j", "i"]


@pytest.mark.parametrize(
    "unit",
    ["(", "[", "{a=", "-", "!", '"${', "true?1:", "[1][", "f(", "1||1&&1==1<1+1*(", '"%{if 1||1&&1==1<1+1*'],
)
def test_nesting_is_bounded(unit):
    assert any("Nesting too deep" in error for error in read(f"x = {unit * 2000}")[1])


def test_closed_nesting_is_bounded():
    deepest = "x = " + '1||1&&1==1<1+1*"%{if ' * 32 + "true" + '}%{endif}"' * 32
    assert read(deepest)[1][0].endswith("Invalid operand")
    assert read("a {\n" * 2000 + "}\n" * 2000)[1] == ["33:4 Nesting too deep"]
    assert read('x = "' + "%{if true}" * 2000 + '"')[1][0].endswith("Nesting too deep")


@pytest.mark.parametrize(
    "source",
    ["1e999999999", "1e-999999999", "9" * 10_000, "1e" + "9" * 10_000, "*".join(["1e99"] * 2000)],
    ids=["huge", "tiny", "digits", "exponent", "product"],
)
def test_numbers_are_bounded(source):
    assert read(f"x = {source}")[1] in (["1:5 Invalid number"], ["1:5 Invalid operand"])


def test_a_long_sum_is_not_nesting():
    assert read("x = " + "+".join("1" * 2000))[0].assignments[0].node.value == 2000
