"""A TCP proxy before PostgreSQL that can cut a connection between a commit and the news of it."""

import asyncio
import re
from contextlib import closing, suppress

import uvloop

WRITES_RECORDS = re.compile(rb'(INSERT INTO|COPY) "?llmflow_usage\b')
COMMITTED = b"C\0\0\0\x0bCOMMIT\0"  # the server's CommandComplete


def serve_cutter(port, server_socket, trigger):
    """While the file `trigger` exists, the next commit of records is cut, and the file is removed."""

    async def relay(from_client, to_client):
        wrote_records = False

        async def upwards():
            nonlocal wrote_records
            with closing(to_server), suppress(OSError):
                while data := await from_client.read(1 << 16):
                    wrote_records |= bool(WRITES_RECORDS.search(data))
                    to_server.write(data)

        with closing(to_client), suppress(OSError):
            from_server, to_server = await asyncio.open_unix_connection(server_socket)
            sending = asyncio.create_task(upwards())
            try:
                while data := await from_server.read(1 << 16):
                    if COMMITTED in data:
                        if wrote_records and trigger.exists():
                            trigger.unlink()
                            return
                        wrote_records = False
                    to_client.write(data)
            finally:
                sending.cancel()

    async def serve():
        await (await asyncio.start_server(relay, "127.0.0.1", port)).serve_forever()

    uvloop.run(serve())
