import json
import logging
import sys

from llmflow.logs import JsonFormatter


def test_a_line_has_its_fields_and_no_exception_text():
    try:
        raise ValueError("a prompt " + "or a secret")
    except ValueError:
        fields = {"msg": "two\nlines", "levelname": "WARNING", "request_id": "r", "exc_info": sys.exc_info()}

    text = JsonFormatter().format(logging.makeLogRecord(fields))

    line = json.loads(text)
    assert (line["msg"], line["level"], line["request_id"]) == ("two\nlines", "WARN", "r")
    assert (line["exception"], len(line["at"])) == ("ValueError", 1)
    assert "\n" not in text
    assert "secret" not in text
