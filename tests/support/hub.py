"""A model hub on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.repositories`, which has each one's files by their names."""

    def do_GET(self):
        path = urllib.parse.unquote(self.path.partition("?")[0])
        owner, repository, *rest = path.removeprefix("/api/models").split("/")[1:]
        files = self.server.repositories[f"{owner}/{repository}"]
        if not path.startswith("/api/"):
            body = files["/".join(rest[2:])]
        elif rest[:1] == ["tree"]:
            listing = [{"type": "file", "path": name, "size": len(own), "oid": "0"} for name, own in files.items()]
            body = json.dumps(listing).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": repository, "sha": "a" * 40, "siblings": siblings}).encode()
        tag = hashlib.sha1(body).hexdigest()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            body = body[int(part[1]) : int(part[2]) + 1]
        elif self.command == "GET":
            self.server.sent_whole.append(path)
        self.send_response(206 if part else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{tag}"')
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def serving(repositories, cache):
    """Yields the server, and the environment of a process that uses it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.repositories = repositories
        hub.sent_whole = []
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        try:
            yield hub, os.environ | settings
        finally:
            hub.shutdown()
