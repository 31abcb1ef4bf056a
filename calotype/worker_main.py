"""The entry point of a worker process: what has to happen before the slow imports."""

import gc
import os
import signal
import sys

from calotype.ipc import process


def main() -> None:
    address, identity, engine_pid, device, attention_backend = sys.argv[1:]
    process.die_with_parent(int(engine_pid))
    process.set_up_child(f"worker {identity.partition('-')[0]}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and the engine drains first
    gc.disable()  # imports make millions of lasting objects; the worker turns it on again once loaded

    import torch

    if attention_backend not in ("auto", "torch") and (device == "cpu" or not torch.cuda.is_available()):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it once, on import

    from calotype.ipc import cuda
    from calotype.runner.worker import Worker

    Worker(address, identity.encode()).run()
    cuda.remove_counter_files()
    process.leave()


if __name__ == "__main__":
    main()
