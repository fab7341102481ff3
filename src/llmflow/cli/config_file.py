"""The `--config` option, and the reading of real files for `llmflow.config`."""

import os
import stat
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from llmflow.config.files import FileKind
    from llmflow.config.load import Loaded

config_option = click.option(
    "-c", "--config", "config", required=True, metavar="FILE", help="The configuration file, in HCL."
)


def load(path: str, *, secrets: bool = True) -> "Loaded":
    from llmflow.config.load import load_settings

    return load_settings(path, read_file, secrets=secrets)


def read_file(path: str, kind: "FileKind") -> bytes:
    from llmflow.config.diagnostics import Invalid
    from llmflow.config.files import FileKind

    try:
        # Without O_NONBLOCK, opening a FIFO waits for a writer.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise Invalid("is not a regular file")
            data = file.read(kind.value + 1)
    except FileNotFoundError:
        hint = "" if path.startswith("/") else " (a relative path starts at the working directory)"
        raise Invalid(f"does not exist{hint}") from None
    except OSError as error:
        raise Invalid(f"cannot be read: {os.strerror(error.errno or 0).lower()}") from None
    except UnicodeEncodeError:
        raise Invalid("has a name that this locale cannot encode") from None
    if len(data) > kind.value:
        raise Invalid(f"is larger than {kind.value >> 10} KiB")
    if kind is FileKind.CERTIFICATES:
        _try_certificates(data)
    return data


def _try_certificates(data: bytes) -> None:
    """Only OpenSSL can tell whether it will take them."""
    import ssl

    from llmflow.config.diagnostics import Invalid
    from llmflow.config.files import certificates

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates(data))
    except ssl.SSLError:
        raise Invalid("holds a damaged certificate") from None
