"""A hub repository without its weights. Each file of weights becomes a sparse one with the real size and header."""

import json
from collections.abc import Collection
from pathlib import Path

from calotype.errors import InvalidRequestError
from calotype.inputs.hub import Repository
from calotype.inputs.weight_files import SUFFIX, is_gguf

_GGUF_HEADER_BYTES = 16 * 2**20  # nothing states its length, and an encoder's has a whole vocabulary
_LONGEST_SAFETENSORS_HEADER = 100 * 10**6


class Outline(Repository):
    """It is written to `folder`. `total_bytes` is the size of the files asked for, and `missing_bytes` what of that the
    hub's cache lacks.
    """

    def __init__(self, repo_id: str, revision: str | None, folder: Path) -> None:
        super().__init__(repo_id, revision)
        self._folder = folder / repo_id
        self.total_bytes = 0
        self.missing_bytes = 0

    def fetch_file(self, file: str) -> Path:
        import huggingface_hub as hub

        path = self._folder / file
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        cached = hub.try_to_load_from_cache(self.id, file, revision=self._revision)
        if isinstance(cached, str):
            path.symlink_to(cached)
        elif file.endswith(SUFFIX) or is_gguf(file):
            with self._explaining_errors():
                self._write_header(hub.hf_hub_url(self.id, file, revision=self._revision), path)
            self.missing_bytes += path.stat().st_size
        else:
            path.symlink_to(super().fetch_file(file))
        self.total_bytes += path.stat().st_size
        return path

    def fetch(self, files: Collection[str]) -> Path:
        for file in files:
            self.fetch_file(file)
        return self._folder

    def _write_header(self, url: str, path: Path) -> None:
        import huggingface_hub as hub

        size = hub.get_hf_file_metadata(url).size or 0
        pieces = {0: _read(url, 0, min(size, _GGUF_HEADER_BYTES))} if is_gguf(path) else _safetensors_pieces(url)
        with path.open("wb") as file:
            file.truncate(size)
            for offset, piece in pieces.items():
                file.seek(offset)
                file.write(piece)


def _safetensors_pieces(url: str) -> dict[int, bytes]:
    """By offset, the header and ComfyUI's descriptions of layers. Those of one length are taken to be alike."""
    length = _read(url, 0, 8)
    data_start = 8 + min(int.from_bytes(length, "little"), _LONGEST_SAFETENSORS_HEADER)
    header = _read(url, 8, data_start)
    pieces = {0: length + header}
    descriptions: dict[int, bytes] = {}
    for name, entry in json.loads(header).items():
        if name.endswith(".comfy_quant"):
            start, stop = (data_start + offset for offset in entry["data_offsets"])
            if stop - start not in descriptions:
                descriptions[stop - start] = _read(url, start, stop)
            pieces[start] = descriptions[stop - start]
    return pieces


def _read(url: str, start: int, stop: int) -> bytes:
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"}
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:
            raise InvalidRequestError("it sends only whole files")
        return response.read()
