"""The ids of requests, which clients see in `X-Request-Id`, and under which records are stored."""

import os
from binascii import hexlify
from collections.abc import Iterator

from llmflow.clock import Clock

RANDOM_BYTES = 8
IDS_AT_ONCE = 256  # Their random parts take one system call.


def request_ids(clock: Clock) -> Iterator[bytes]:
    """Ids begin with the time. Wholly random ids would scatter over the store's index, at twice the cost."""
    while True:
        for random in hexlify(os.urandom(RANDOM_BYTES * IDS_AT_ONCE), b" ", RANDOM_BYTES).split():
            yield b"llmf-%08x%b" % (int(clock.time()), random)
