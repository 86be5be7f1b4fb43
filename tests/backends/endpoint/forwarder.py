"""A program to launch: `forwarder.py PORT MOCK_PORT FOLDER [DIES_AT]` passes connections on to a mock.

It leaves a child in another session, as a server may, and writes both their numbers into the folder.
"""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

port, mock_port, folder, dies_at = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]
posts = 0


async def copy(reader, writer):
    global posts
    while data := await reader.read(2**16):
        posts += data.startswith(b"POST")
        if [str(posts)] == dies_at:
            print("RuntimeError: the card fell off the bus")
            os._exit(7)
        writer.write(data)
    writer.close()


async def forward(reader, writer):
    from_mock, to_mock = await asyncio.open_connection("127.0.0.1", mock_port)
    await asyncio.gather(copy(reader, to_mock), copy(from_mock, writer), return_exceptions=True)


def stop(*_):
    print("asked to stop")
    os._exit(0)


async def main():
    signal.signal(signal.SIGTERM, stop)
    print("loading with", os.environ.get("FLAVOUR"), os.environ.get("SUT_API_KEY"))
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (folder / "pids").write_text(f"{os.getpid()} {child.pid}")
    await (await asyncio.start_server(forward, "127.0.0.1", port)).serve_forever()


asyncio.run(main())
