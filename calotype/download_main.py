"""The entry point of a process that fetches one LoRA from the hub, and writes a `Reply` with its path."""

import os
import signal
import sys

from calotype.errors import CalotypeError, describe, error_name
from calotype.inputs import lora_files
from calotype.ipc import messages, process
from calotype.ipc.messages import Reply


def main() -> None:
    engine_pid, name = sys.argv[1:]
    process.die_with_parent(int(engine_pid))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as in a worker
    signal.signal(signal.SIGINT, lambda *_: sys.exit(1))  # the engine's way to stop it
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        reply = Reply(0, os.fsencode(lora_files.download(name)))
    except CalotypeError as error:
        reply = Reply(0, error=describe(error), error_type=error_name(error))
    sys.stdout.buffer.write(messages.encode(reply))


if __name__ == "__main__":
    main()
