"""The ids of requests, which clients see in `X-Request-Id`, and under which records are stored."""

import os
from binascii import hexlify
from collections.abc import Iterator

from llmflow.clock import Clock

RANDOM_BYTES = 8
IDS_AT_ONCE = 256  # Their random parts take one system call.


def request_ids(clock: Clock) -> Iterator[bytes]:
    """Yield ids that begin with the time, since wholly random ids take twice as long to index."""
    while True:
        for random in hexlify(os.urandom(RANDOM_BYTES * IDS_AT_ONCE), b" ", RANDOM_BYTES).split():
            yield b"llmf-%08x%b" % (int(clock.time()), random)
