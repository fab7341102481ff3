"""Tokens to attributes and blocks. A bad statement is reported and skipped, so one run finds them all."""

from llmflow.config.diagnostics import Report
from llmflow.config.hcl.expressions import Expressions
from llmflow.config.hcl.lexer import Unterminated, tokenize
from llmflow.config.hcl.tokens import ESCAPE_HINT, BadSyntax, Cursor, Token
from llmflow.config.hcl.tree import Assignment, Block, Body, Node


def parse(text: str, report: Report) -> Body | None:
    """None if the blocks do not balance: whatever else was said of such a file would mislead."""
    return _Parser(text, report).file()


class _Parser:
    def __init__(self, text: str, report: Report) -> None:
        self._tokens = tokenize(text)
        self._cursor = Cursor(self._tokens)
        self._expressions = Expressions(self._cursor, report)
        self._report = report
        self._balanced = True

    @property
    def _next(self) -> Token:
        """Unlike the cursor's `peek`, it does not raise on an error token."""
        return self._tokens[self._cursor.position]

    def file(self) -> Body | None:
        body = self._body()
        while self._next.kind == "}":
            self._unbalanced(self._cursor.take().at, "Unexpected closing brace", "no block is open here")
            self._body()
        for token in self._tokens[-2:]:
            if isinstance(error := token.error, Unterminated):
                self._unbalanced(error.at, error.summary, error.detail)
        return body if self._balanced else None

    def _unbalanced(self, at: int, summary: str, detail: str) -> None:
        self._balanced = False
        self._report.error(at, summary, detail)

    def _body(self) -> Body:
        body = Body()
        self._cursor.skip_newlines()
        while self._next.kind not in ("}", "end"):
            start = self._cursor.position
            try:
                self._statement(body)
            except BadSyntax as error:
                self._report.error(error.at, error.summary, error.detail)
                self._cursor.position = start
                self._skip_statement(body)
            self._cursor.skip_newlines()
        return body

    def _statement(self, body: Body) -> None:
        name = self._cursor.expect("name", "Attribute or block expected", "each starts with an unquoted name")
        if self._cursor.accept("="):
            node = self._expressions.expression()
            self._end_of_statement()
            body.assignments.append(Assignment(name.text, name.at, node))
        else:
            block = self._block(name)
            self._end_of_statement()
            body.blocks.append(block)

    def _end_of_statement(self) -> None:
        token = self._cursor.peek()
        if token.kind not in ("newline", "}", "end"):
            hint = ", with no comma; a number is written like 1024 or 0.25" if token.kind == "," else ""
            raise BadSyntax(token.at, "Missing newline", f"each attribute or block has its own line{hint}")

    def _block(self, name: Token) -> Block:
        labels = []
        while token := self._cursor.accept("name", "string"):
            if len(token.parts) > 1:
                raise BadSyntax(token.at, "Invalid block label", f"a label is plain text; {ESCAPE_HINT}")
            labels.append(Node(token.text or str(token.parts[0]), token.at))
        detail = 'an attribute needs "=" here, and a block needs "{" on this line'
        opening = self._cursor.expect("{", "Attribute or block expected", detail)
        with self._cursor.nested():
            body = self._body()
        if not self._cursor.accept("}"):
            detail = 'a "}" is missing, for this block or for one inside it'
            self._unbalanced(opening.at, "Unclosed block", detail)
        return Block(name.text, name.at, tuple(labels), body)

    def _skip_statement(self, body: Body) -> None:
        """Stops at the end of its last line, or at the brace that closes the block around it."""
        braces = brackets = 0
        while (token := self._next).kind != "end":
            if braces == 0 and token.kind == "}":
                return
            if braces == 0 and token.kind == "newline" and (brackets <= 0 or self._statement_follows()):
                return
            braces += (token.kind == "{") - (token.kind == "}")
            brackets += (token.kind in ("(", "[")) - (token.kind in (")", "]"))
            if token.kind == "name":
                body.skipped.add(token.text)
            self._cursor.position += 1
        self._balanced &= braces == 0

    def _statement_follows(self) -> bool:
        """Tells a bracket left open from a list that goes on."""
        start = self._cursor.position + 1
        match [token.kind for token in self._tokens[start : start + 2]]:
            case ["name", "=" | "{" | "string" | "name"]:
                return True
        return False
