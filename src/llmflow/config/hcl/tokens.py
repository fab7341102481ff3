"""Tokens, and a cursor over them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

MAX_DEPTH = 32  # a level costs up to 15 Python frames, of the 1,000 allowed
ESCAPE_HINT = 'for a literal "${" or "%{", write "$${" or "%%{"'


class BadSyntax(Exception):
    """Ends the statement in which it is found. It quotes no text, in case the file is a secret."""

    def __init__(self, at: int, summary: str, detail: str) -> None:
        self.at = at
        self.summary = summary
        self.detail = detail


def too_deep(at: int) -> BadSyntax:
    return BadSyntax(at, "Nesting too deep", f"at most {MAX_DEPTH} levels are allowed")


@dataclass(frozen=True, slots=True)
class Token:
    kind: str  # name, number, string, heredoc, newline, error, end, or the punctuation itself
    at: int
    text: str = ""
    parts: "Sequence[str | Embedded]" = ()  # of a string or heredoc: text first, last and in between
    error: BadSyntax | None = None


@dataclass(frozen=True, slots=True)
class Embedded:
    """A `${ }` or `%{ }` in a string."""

    at: int
    directive: bool
    tokens: Sequence[Token]
    trims_before: bool
    trims_after: bool


class Cursor:
    """Reads a list of tokens that closes with `end`."""

    def __init__(self, tokens: Sequence[Token], depth: int = 0) -> None:
        self.tokens = tokens
        self.position = 0
        self.depth = depth
        self._multiline = False

    def peek(self) -> Token:
        if self._multiline:
            self.skip_newlines()
        token = self.tokens[self.position]
        if token.error:
            raise token.error
        return token

    def take(self) -> Token:
        token = self.peek()
        if token.kind != "end":
            self.position += 1
        return token

    def accept(self, *kinds: str) -> Token | None:
        return self.take() if self.peek().kind in kinds else None

    def expect(self, kind: str, summary: str, detail: str) -> Token:
        if token := self.accept(kind):
            return token
        raise BadSyntax(self.peek().at, summary, detail)

    def skip_newlines(self) -> None:
        while self.tokens[self.position].kind == "newline":
            self.position += 1

    @contextmanager
    def nested(self, *, multiline: bool | None = None) -> Iterator[None]:
        """One level deeper. Where `multiline`, as between brackets, line ends mean nothing."""
        if self.depth >= MAX_DEPTH:
            raise too_deep(self.tokens[self.position].at)
        outer = self._multiline
        self._multiline = outer if multiline is None else multiline
        self.depth += 1
        try:
            yield
        finally:
            self._multiline = outer
            self.depth -= 1
