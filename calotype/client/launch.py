"""Starting an engine process for one client, and making sure that nothing of it remains."""

import contextlib
import dataclasses
import logging
import os
import signal
import time

import msgspec

from calotype.config import DiffusionConfig
from calotype.errors import InvalidRequestError
from calotype.ipc import process
from calotype.ipc.sockets import SocketFolder, sweep_socket_folders

_PATIENCE_SECONDS = 10.0


class EngineProcess:
    """It has a session of its own, so the terminal's Ctrl-C reaches only the caller, who decides."""

    def __init__(self, config: DiffusionConfig) -> None:
        backend = config.engine_backend
        if isinstance(backend, type):
            config = dataclasses.replace(config, engine_backend=f"{backend.__module__}:{backend.__qualname__}")
        elif not isinstance(backend, str | None):
            raise InvalidRequestError(f"engine_backend must be an import path, not {backend!r}")
        try:
            options = msgspec.json.encode(config).decode()
        except UnicodeError as error:
            raise InvalidRequestError(f"the options must be valid Unicode: {error}") from None
        level = logging.getLevelName(logging.getLogger("calotype").getEffectiveLevel())
        environment = {process.LOG_LEVEL_VARIABLE: os.environ.get(process.LOG_LEVEL_VARIABLE, level)}
        process.raise_descriptor_limit()
        self._folder = SocketFolder()
        self.address = str(self._folder.path / "engine")
        try:
            arguments = (self.address, str(os.getpid()), options)
            self.process = process.spawn("calotype.engine", *arguments, env=environment, new_session=True)
        except BaseException:
            self._folder.close()
            raise

    def reap(self) -> None:
        """Wait for the process to leave, then kill whatever is left of its group."""
        process.stop([self.process], _PATIENCE_SECONDS)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            for _ in range(100):
                os.killpg(self.process.pid, signal.SIGKILL)
                time.sleep(0.01)
        self._folder.close()
        sweep_socket_folders()  # a killed engine leaves its workers' folder
