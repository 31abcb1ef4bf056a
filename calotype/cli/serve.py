"""`calotype serve`: keep an engine running for other programs."""

import argparse
import dataclasses
import importlib.util
import logging
import os
import re
import stat
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from calotype.cli.config_file import parse_settings, read_config
from calotype.cli.options import add_engine_options, engine_options, flag_of, positive_integer, positive_number
from calotype.errors import CalotypeError, InvalidRequestError
from calotype.serve.options import HttpOptions

KEY_VARIABLE = "CALOTYPE_API_KEY"
_EXTRA = ("fastapi", "uvicorn", "prometheus_client", "python_multipart")
_PLAIN_HTTP_OPTIONS: dict[str, tuple[Callable[[str], object], str]] = {
    "host": (str, "the address to listen on"),
    "port": (int, "the port to listen on; 0 takes any free one"),
    "max_body_mb": (positive_number, "the largest request, in MiB"),
    "max_buffered_mb": (positive_number, "all uploads and unsent responses together, in MiB"),
    "max_connections": (positive_integer, "open connections, and at most half of `ulimit -n`"),
    "stall_seconds": (positive_number, "how long a caller may take over its headers, or pause in a body"),
    "max_stored_mb": (positive_number, "the room for videos and for pictures that are returned by URL, in MiB"),
    "url_seconds": (positive_number, "how long such a picture is kept"),
    "keep_video_seconds": (positive_number, "how long a finished video is kept"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]\n       %(prog)s --config FILE [options]"
    levels = ("debug", "info", "warning", "error")
    parser.add_argument(
        "--log-level", choices=levels, default="info", help="the least severe lines to log (default: info)"
    )
    parser.add_argument(
        "--drain-seconds", type=positive_number, default=600, metavar="N", help="how long SIGTERM waits (default: 600)"
    )
    http = parser.add_argument_group("HTTP", "OpenAI's images and videos APIs, and a page; see docs/serving.md.")
    http.add_argument("--http", action=argparse.BooleanOptionalAction, help="also serve HTTP; needs calotype[serve]")
    for name, (kind, meaning) in _PLAIN_HTTP_OPTIONS.items():
        http.add_argument(
            flag_of(name),
            type=kind,
            metavar="TEXT" if kind is str else "N",
            help=f"{meaning} (default: {vars(HttpOptions)[name]})",
        )
    http.add_argument("--api-key", metavar="KEY", help=f"what callers must send; better, set {KEY_VARIABLE}")
    http.add_argument("--model-name", metavar="NAME", help="the model's name for callers")
    http.add_argument("--lora", action="append", metavar="NAME=PATH", help="offer a LoRA by name; may be repeated")
    http.add_argument("--store-dir", metavar="FOLDER", help="keep videos and URL pictures here rather than in memory")
    http.add_argument(
        "--cors-origin",
        dest="cors_origins",
        type=_origin,
        action="append",
        metavar="ORIGIN",
        help="let pages of this origin, or of any with '*', call the server; may be repeated",
    )
    http.add_argument(
        "--open-metrics", action=argparse.BooleanOptionalAction, help="serve /metrics without the API key"
    )
    add_engine_options(parser)


def run(parsed: argparse.Namespace) -> int:
    import asyncio

    from calotype.ipc.sockets import check_socket_path
    from calotype.serve.service import Service

    http_options = None
    if parsed.http:
        http_options = _http_options(parsed)
    else:
        _refuse_http_flags(parsed)
    logging.basicConfig(format="%(asctime)s %(levelname)s server: %(message)s", force=True)
    logging.getLogger("calotype").setLevel(parsed.log_level.upper())  # the engine and its workers take this level
    front_end = None
    if http_options is not None:
        if not all(map(importlib.util.find_spec, _EXTRA)):
            raise CalotypeError("--http needs the serve extra; get it with: pip install 'calotype[serve]'")
        from calotype.serve.server import HttpServer

        front_end = HttpServer(http_options)
    options = engine_options(parsed)
    options["socket_path"] = options.get("socket_path") or _private_folder() / "engine"
    check_socket_path(Path(options["socket_path"]).absolute())  # before it is printed as this server's

    async def serve() -> int:
        service = Service(parsed.model, options, http_options.loras.values() if http_options else ())
        print(f"Python: calotype.Client.connect({service.client.address!r})", flush=True)
        if front_end is not None:
            front_end.start(service)
            print(f"HTTP: {front_end.url}/v1", flush=True)
            print(f"Page: {front_end.url}/", flush=True)
        return await service.run(front_end, parsed.drain_seconds)

    return asyncio.run(serve())


class Settings(NamedTuple):
    model: str
    engine: dict[str, Any]
    http: HttpOptions
    log_level: str
    drain_seconds: float


def settings_from(mapping: Mapping[str, Any]) -> Settings:
    """From the keys of a config file, over those of the file that `config` names. `http` is implied."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    parsed = parser.parse_args([])
    keys = dict(mapping)
    if file := keys.pop("config", None):
        vars(parsed).update(read_config(parser, os.fspath(file)))
    vars(parsed).update(parse_settings(parser, keys))
    if not parsed.model:
        raise InvalidRequestError("the key model is missing; give a hub id, a checkpoint's folder or 'demo'")
    if parsed.http is False:
        raise InvalidRequestError("http cannot be false here, where only HTTP is served")
    return Settings(parsed.model, engine_options(parsed), _http_options(parsed), parsed.log_level, parsed.drain_seconds)


def _given_http_flags(parsed: argparse.Namespace) -> dict[str, Any]:
    names = ["lora", *(field.name for field in dataclasses.fields(HttpOptions))]
    return {name: value for name in names if (value := vars(parsed).get(name)) is not None}


def _refuse_http_flags(parsed: argparse.Namespace) -> None:
    names = list(_given_http_flags(parsed))
    if parsed.http is False:  # which sets the config file's aside
        names = [name for name in names if name not in parsed.from_config]
    name = next(iter(names), None)
    if name is None:
        return
    if name in parsed.from_config:
        raise InvalidRequestError(f"{parsed.config}: {name} needs http = true")
    flag = "--cors-origin" if name == "cors_origins" else flag_of(name)
    raise InvalidRequestError(f"{flag} needs --http")


def _http_options(parsed: argparse.Namespace) -> HttpOptions:
    given = _given_http_flags(parsed)
    key = given.setdefault("api_key", os.environ.get(KEY_VARIABLE))
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise InvalidRequestError(f"the API key (--api-key or {KEY_VARIABLE}) must be visible ASCII, and not empty")
    if given.get("host") == "":  # which would mean every interface
        raise InvalidRequestError("--host is empty")
    folder = Path(parsed.model).expanduser()
    given.setdefault("model_name", folder.resolve().name if folder.exists() or folder.is_absolute() else parsed.model)
    return HttpOptions(loras=_loras(given.pop("lora", [])), **given)


def _origin(text: str) -> str:
    """As a browser sends it."""
    origin = text.removesuffix("/").lower()
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*,]+", origin):
        raise argparse.ArgumentTypeError(f"expected one origin such as https://example.com, or *, not {text!r}")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _loras(entries: list[str]) -> dict[str, str]:
    from calotype.inputs.lora_files import resolve_loras
    from calotype.inputs.weight_files import check_header

    loras = {}
    for entry in entries:
        name, _, location = entry.partition("=")
        if not name or not location or name in loras:
            raise InvalidRequestError(f"--lora takes NAME=PATH, each name once, not {entry!r}")
        path = loras[name] = os.path.abspath(os.path.expanduser(location))
        if not os.path.exists(path):
            raise InvalidRequestError(f"--lora {name}: {path} does not exist")
        (lora,) = resolve_loras(path, 1)
        check_header(Path(lora.path))  # now, rather than after the minutes that the model takes to load
    return loras


def _private_folder() -> Path:
    """Its name is predictable, so another user could have made it first."""
    folder = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir(), f"calotype-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InvalidRequestError(f"{folder} is not a folder of this user alone; remove it, or give --socket-path")
    return folder
