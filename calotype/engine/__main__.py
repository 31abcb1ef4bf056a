"""The entry point of the engine process."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import msgspec

from calotype.config import DiffusionConfig
from calotype.engine.server import EngineServer
from calotype.ipc import process


def main() -> None:
    address, owner_pid, options = sys.argv[1:]
    process.set_up_child("engine")
    try:
        if os.getppid() == int(owner_pid):
            server = EngineServer(msgspec.json.decode(options, type=DiffusionConfig), address, int(owner_pid))
            asyncio.new_event_loop().run_until_complete(server.run())
    finally:
        shutil.rmtree(Path(address).parent, ignore_errors=True)  # the owner may have been killed
    process.leave()


if __name__ == "__main__":
    main()
