"""Admin request bodies, read as v0.2.0 read them: under any Content-Type, with field names in any case."""

from typing import TypeVar

import msgspec
from fastapi import Request

from llmflow.dialects.document import NULL, encode, open_body
from llmflow.errors import Refusal

MAX_BODY_BYTES = 64 << 10

S = TypeVar("S", bound=msgspec.Struct)


async def read_body(request: Request, shape: type[S]) -> S:
    """Null counts as absent. An unknown field is refused, by name."""
    fields = {
        name.lower() if name.isascii() else name: value
        for name, value in open_body(await request.body()).items()
    }
    for name in fields.keys() - shape.__struct_fields__:
        raise Refusal(400, f'unknown field "{name[:64]}"')
    try:
        present = {name: value for name, value in fields.items() if value != NULL}
        return msgspec.json.decode(encode(present), type=shape)
    except msgspec.ValidationError as error:
        raise Refusal(400, str(error).replace("`$.", "`")) from None
