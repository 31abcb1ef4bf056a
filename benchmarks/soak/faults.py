"""What goes wrong during the soak, while ordinary requests keep coming."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import os
import resource
import shutil
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
from PIL import Image

import calotype
from benchmarks.rig import PATIENCE, Rig, frozen, wait_until
from benchmarks.soak import callers
from benchmarks.soak.callers import Case, Outcomes

_TINY: dict[str, Any] = {"prompt": "a star", "seed": 1, "num_inference_steps": 1, "true_cfg_scale": 1.0}
_TINY_ARRAY = _TINY | {"height": 32, "width": 32, "output_type": "np"}
_UPLOAD = _TINY | {"output_resolution": 64}
_LARGE_DECODE = _TINY | {"height": 256, "width": 256, "num_images_per_prompt": 8, "priority": 1}


class Faults:
    """`outcomes` counts their requests like any others, and whatever else was not as it should be."""

    def __init__(self, rig: Rig, spare_client: ProcessPoolExecutor) -> None:
        self.outcomes = Outcomes(completed=3)  # those just below
        self.kills = 0
        self._rig = rig
        self._client = client = rig.client
        self._spare_client = spare_client
        self._tiny = Case.run(client, _TINY_ARRAY)
        self._edit = Case.run(client, _TINY_ARRAY | {"image": Image.new("RGB", (64, 64)), "output_resolution": 64})
        self._photo = _png(Image.linear_gradient("L").resize((4000, 3000)))
        self._edited_photo = np.asarray(client.generate(image=self._photo, **_UPLOAD).images[0], int)

    def each_round(self) -> list[Callable[[], None]]:
        return [
            self.hang_a_replica,
            self.abort_large_decodes,
            self.repeat_collective_calls,
            self.name_bad_loras,
            self.terminate_the_workers,
            self.freeze_the_engine,
            self.open_silent_connections,
            self.upload_to_a_full_disk,
            self.upload_large_pictures,
            self.flood_with_edits,
            self.freeze_a_client,
        ]

    def kill_a_worker(self) -> None:
        os.kill(self._rig.workers()[self.kills % 2], signal.SIGKILL)
        self.kills += 1
        wait_until(lambda: self._client.stats()["restarts"] >= self.kills)

    def kill_a_sleeping_worker(self) -> None:
        """For an idle engine."""
        self._client.sleep()
        self.kill_a_worker()
        self._client.wake_up()

    def decode_on_each_replica(self) -> None:
        """For an idle engine. A worker's first large decode starts a thread and grows its heap, which is no leak."""
        with frozen(self._rig.workers()):
            jobs = [self._client.submit(**_LARGE_DECODE | {"prompt": prompt}) for prompt in ("left", "right")]
        for job in jobs:
            job.result(PATIENCE)
            self.outcomes["completed"] += 1

    def terminate_everything(self) -> None:
        """As systemd does. This ends the server."""
        workers = self._rig.workers()
        with frozen(workers):
            job = self._client.submit(**self._tiny.call)
            for pid in (self._rig.server.pid, self._rig.engine_pid, *workers):
                os.kill(pid, signal.SIGTERM)
        self.outcomes[self._tiny.judge(job)] += 1
        self._expect("a clean exit", self._rig.server.wait(PATIENCE) == 0)
        self._expect("a log of whole lines", "\\nFORGED" in self._rig.log and "\nFORGED" not in self._rig.log)
        self._expect("a restart for each kill", self._rig.log.count("restarting replica") == self.kills)

    def clean_the_temporary_folder(self) -> None:
        shutil.rmtree(self._rig.temporary, ignore_errors=True)
        wait_until(lambda: os.path.exists(self._rig.address))
        calotype.Client.connect(self._rig.address, timeout=PATIENCE).close()

    def hang_a_replica(self) -> None:
        with frozen(self._rig.workers()[1:]):
            time.sleep(1.5)  # longer than it may borrow pages

    def abort_large_decodes(self) -> None:
        job = self._client.submit(**_LARGE_DECODE)
        next(iter(job))
        job.abort()
        try:
            job.result(PATIENCE)
            self.outcomes["completed"] += 1
        except calotype.DiffusionRequestAbortedError:
            self.outcomes["aborted"] += 1

    def repeat_collective_calls(self) -> None:
        def ping() -> None:
            while not job.done():
                self._client.collective_rpc("ping")

        job = self._client.submit(**self._tiny.call)
        with ThreadPoolExecutor(2) as threads:
            pingers = [threads.submit(ping) for _ in range(2)]
            self.outcomes[self._tiny.judge(job)] += 1
            job.abort()
        for pinger in pingers:
            pinger.result()

    def name_bad_loras(self) -> None:
        """One that the hub never sends, and a damaged one whose name would start a line of the log."""
        forged = self._rig.folder / "a\nFORGED.safetensors"
        forged.touch()
        for lora, words, outcome in (
            ("someone/slow/lora.safetensors", "download_timeout", "refused"),
            (forged, "cannot use the LoRA", "failed"),
        ):
            try:
                self._client.generate(lora=lora, **self._tiny.call)
                self._expect("an error for a bad LoRA", False)
            except calotype.InvalidRequestError as error:
                self._expect(f"{words!r} in {error}", words in str(error))
                self.outcomes[outcome] += 1

    def terminate_the_workers(self) -> None:
        for pid in self._rig.workers():
            os.kill(pid, signal.SIGTERM)

    def freeze_the_engine(self) -> None:
        with frozen([self._rig.engine_pid]):
            self._expect("503 from a frozen engine", self._rig.ask("/health")[0] == 503)
        wait_until(lambda: self._rig.ask("/health")[0] == 200)

    def open_silent_connections(self) -> None:
        with contextlib.ExitStack() as stack:
            for _ in range(600):  # more than the server keeps
                stack.enter_context(socket.create_connection(("127.0.0.1", self._rig.port), PATIENCE))
            self._expect("200 beside silent connections", self._rig.ask("/health")[0] == 200)

    def upload_to_a_full_disk(self) -> None:
        noise = _png(Image.fromarray(np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)))
        server = self._rig.server.pid
        soft, hard = resource.prlimit(server, resource.RLIMIT_FSIZE)
        resource.prlimit(server, resource.RLIMIT_FSIZE, (2**19, hard))
        status, _ = self._rig.upload(noise, **_UPLOAD)
        resource.prlimit(server, resource.RLIMIT_FSIZE, (soft, hard))
        self._expect("503 from a full disk", status == 503)

    def upload_large_pictures(self) -> None:
        with ThreadPoolExecutor(4) as threads:
            for status, body in threads.map(lambda _: self._rig.upload(self._photo, **_UPLOAD), range(4)):
                if status != 200:
                    self._expect(f"200 for an upload, not {body!r}", False)
                    continue
                edited = Image.open(io.BytesIO(base64.b64decode(json.loads(body)["data"][0]["b64_json"])))
                is_same = np.abs(np.asarray(edited, int) - self._edited_photo).max() <= 1
                self.outcomes["completed" if is_same else "wrong picture"] += 1

    def flood_with_edits(self) -> None:
        jobs = []
        with frozen(self._rig.workers()):
            try:
                while True:
                    jobs.append(self._client.submit(**self._edit.call))
            except calotype.QueueFullError as error:
                self._expect(f"a shortage of descriptors in {error}", "ulimit -n" in str(error))
                self.outcomes["told to wait"] += 1
        self.outcomes.update(map(self._edit.judge, jobs))

    def freeze_a_client(self) -> None:
        process = psutil.Process(self._spare_client.submit(callers.settle).result())
        with frozen(self._rig.workers()):
            outcomes = self._spare_client.submit(callers.submit_and_freeze, self._tiny, 450)
            wait_until(lambda: process.status() == psutil.STATUS_STOPPED or outcomes.done())
        try:
            wait_until(lambda: self._client.stats()["held_back"])
            self.outcomes[self._edit.judge(self._client.submit(**self._edit.call))] += 1
        finally:
            process.resume()
        self.outcomes += outcomes.result()

    def _expect(self, what: str, holds: bool) -> None:
        if not holds:
            self.outcomes[f"times without {what}"] += 1


def _png(picture: Image.Image) -> bytes:
    content = io.BytesIO()
    picture.save(content, "PNG")
    return content.getvalue()
