"""Servers for the tests, each on its own socket and a free loopback port."""

import base64
import contextlib
import io
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import httpx2
import numpy as np
import openai
import psutil
from openai.types import ErrorObject
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import calotype
from tests.support import eventually, with_defaults

ROOT = Path(__file__).parents[2]
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"
VIDEOS = "/v1/videos"
ENDLESS = 500_000  # steps: such a request ends only by being aborted
PATIENCE = 180
HTTP = ("--http", "--port", "0")
CALOTYPE = (sys.executable, "-m", "calotype")
# `None` in sys.modules is how Python marks a package as not importable.
WITHOUT_EXTRA = (
    sys.executable,
    "-c",
    "import sys; from_extra = 'fastapi starlette pydantic uvicorn prometheus_client python_multipart'.split();"
    "sys.modules.update(dict.fromkeys(from_extra)); from calotype.cli import main; sys.exit(main())",
)


class Server:
    """A `calotype serve` process. Its default socket and temporary files lie in a folder of its own."""

    def __init__(self, model, *flags, command=CALOTYPE, key=None):
        self.folder = Path(tempfile.mkdtemp(prefix="serve-"))
        self._output = self.folder / "output"
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*command, "serve", str(model), "--device", "cpu", *map(str, flags)],
                env=environment(self.folder, key),
                cwd=ROOT,
                stdout=output,
                stderr=output,
            )
        self._closers = contextlib.ExitStack()
        self.key = key

    def __enter__(self):
        try:
            self.address = self.wait_for(r"connect\('(.*)'\)")[1]
            if "--http" in self.process.args:
                found = self.wait_for(r"HTTP: (http://127\.0\.0\.1:(\d+))/v1")
                self.url, self.port = found[1], int(found[2])
                self.http = self._closers.enter_context(self.new_http(self.key))
                self.openai = self._closers.enter_context(self.new_openai(self.key or "none"))
                self.videos = self._closers.enter_context(self.new_openai(self.key or "none", strict=False)).videos
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._closers.close()
        self.process.kill()  # the engine and its workers follow it
        self.process.wait()
        print(self.log[-4000:])
        shutil.rmtree(self.folder, ignore_errors=True)

    def new_http(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False)

    def new_openai(self, key, *, strict=True):
        """If `strict`, it checks every response against the package's own types, which know only four video sizes."""
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=self.new_http(),
            _strict_response_validation=strict,
        )

    @property
    def log(self):
        return self._output.read_text(errors="replace")

    def wait_for(self, pattern):
        eventually(lambda: re.search(pattern, self.log) or self.process.poll() is not None, PATIENCE)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def until_ready(self):
        assert self.wait_for(r"Ready\.|the engine has failed")[0] == "Ready.", self.log
        self.client = self._closers.enter_context(calotype.Client.connect(self.address, timeout=PATIENCE))
        return self

    def health(self):
        response = self.http.get("/health")
        return response.status_code, response.json()["status"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return next((s.value for s in samples if s.name == f"calotype_{name}" and s.labels == labels), None)

    def until_holding(self, count):
        eventually(lambda: (stats := self.client.stats())["running"] + stats["waiting"] == count, PATIENCE)

    def fuzz(self, folder, phases, examples, *flags):
        """Schemathesis finds no server error, and no response that departs from the schema."""
        checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{self.url}/openapi.json", *flags]
        command += ["--header", f"Authorization: Bearer {self.key}", "--checks", checks, "--phases", phases]
        command += f"--seed 0 --max-examples {examples} --request-timeout 180 --max-redirects 0".split()
        command += ["--generation-database", "none", "--suppress-health-check", "all"]
        run = subprocess.run(command, cwd=folder, env=environment(self.folder), capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr

    def descendants(self):
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    @contextlib.contextmanager
    def worker_paused(self):
        """No request can finish meanwhile, however slow the test runs."""
        (worker,) = self.client.stats()["worker_pids"]
        os.kill(worker, signal.SIGSTOP)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)

    def send(self, route, **fields):
        """Send a request and return its open socket, so that a test can drop it at a chosen moment."""
        if route == EDITS:
            request = self.http.build_request("POST", route, data=fields, files={"image": png(noise())})
        else:
            request = self.http.build_request("POST", route, json=fields)
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(f"POST {route} HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        return connection

    @contextlib.contextmanager
    def joined_program(self, code):
        """Another process that runs `code` with a joined `client`, and then stays. Yields once the code has run."""
        lines = (
            f"import calotype, sys; client = calotype.Client.connect({self.address!r}, timeout={PATIENCE})",
            textwrap.dedent(code),
            "print('done', flush=True); sys.stdin.read()",
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", "\n".join(lines)], text=True, **pipes) as program:
            try:
                assert program.stdout.readline() == "done\n"
                yield program
            finally:
                program.kill()


def environment(folder, key=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CALOTYPE_")}
    own = {"XDG_RUNTIME_DIR": str(folder), "TMPDIR": str(folder), "NO_PROXY": "127.0.0.1"}
    return inherited | own | ({} if key is None else {"CALOTYPE_API_KEY": key})


def with_small_defaults(checkpoint, folder):
    return with_defaults(checkpoint, folder, output_resolution=64, num_inference_steps=4)


def noise(seed=0, side=64):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8))


def png(picture):
    content = io.BytesIO()
    picture.save(content, "PNG")
    return content.getvalue()


def opened(content):
    """A picture from its bytes, or from those in base64."""
    return Image.open(io.BytesIO(base64.b64decode(content) if isinstance(content, str) else content))


def refusal(response, status):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"])


def assert_same(actual, expected, levels=0):
    """`levels` is 1 where the two ran in different batches, which may round a pixel the other way."""
    actual, expected = np.asarray(actual, dtype=int), np.asarray(expected, dtype=int)
    assert actual.shape == expected.shape
    assert expected.std() > 2, "the reference is flat, so agreeing with it shows nothing"
    assert np.abs(actual - expected).max() <= levels
