"""The page in a headless Chromium, used through its labels and roles."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serve.support import PATIENCE, environment, opened, png

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def chromium():
    path = next(filter(None, map(shutil.which, _NAMES)), None)
    if path is None:
        pytest.skip("needs Chromium on PATH, such as Debian's package `chromium`")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser:
        yield browser


class Visit:
    """A tab on a server's page, with a record of what it has requested and of what went wrong in it."""

    def __init__(self, page, server):
        self.page = page
        self.server = server
        self.urls = []
        self.faults = []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", self.faults.append)
        page.on("console", self._note_blocked_content)
        self.viewer = page.get_by_role("region", name="Result", exact=True)
        self.status = self.viewer.get_by_role("status")
        self.error = self.viewer.get_by_role("alert")
        self.preview = self.viewer.get_by_alt_text("Preview")
        self.download_link = page.get_by_role("link", name="Download")
        self.results = page.get_by_role("group", name="This visit").get_by_role("radio")

    def _note_blocked_content(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def assert_clean(self):
        assert self.faults == []
        own = (f"{self.server.url}/", f"blob:{self.server.url}/", "data:")
        assert [url for url in self.urls if not url.startswith(own)] == []

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def upload(self, label, pictures):
        """`pictures` maps file names to pictures."""
        files = [{"name": name, "mimeType": "image/png", "buffer": png(picture)} for name, picture in pictures.items()]
        self.field(label).set_input_files(files)

    def start(self, prompt, **settings):
        """The settings are named by their labels."""
        self.field("Prompt").fill(prompt)
        for label, value in settings.items():
            self.field(label).fill(str(value))
        self.button("Generate").click()

    def generate(self, prompt, **settings):
        self.start(prompt, **settings)
        return self.picture()

    def download(self):
        """Wait for the request to end, and return the name and the content of its result."""
        expect(self.button("Cancel")).to_be_hidden()
        assert self.error.text_content() == ""
        with self.page.expect_download() as started:
            self.download_link.press("Enter")
        return started.value.suggested_filename, Path(started.value.path()).read_bytes()

    def picture(self):
        return opened(self.download()[1])

    def tab_to(self, target):
        for _ in range(40):
            if target.evaluate("node => node === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {target}")

    def snippet(self, language):
        self.page.get_by_role("radio", name=language, exact=True).check()
        return self.page.locator("pre").text_content()

    def run_curl(self, folder):
        """Run the shown command in `folder`, and return the JSON that it prints."""
        if shutil.which("curl") is None:
            pytest.skip("needs curl")
        return json.loads(self._run(["sh", "-c", self.snippet("curl")], folder))

    def run_python(self, folder):
        self._run([sys.executable, "-c", self.snippet("Python")], folder)

    def _run(self, command, folder):
        variables = environment(folder, self.server.key) | {"no_proxy": "127.0.0.1"}
        run = subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=PATIENCE)
        assert run.returncode == 0, run.stderr.decode()
        return run.stdout
