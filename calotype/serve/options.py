"""What an operator can set about the HTTP server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MIB = 2**20


@dataclass(frozen=True)
class HttpOptions:
    """docs/serving.md explains each option. `loras` maps the names that callers may use to absolute paths."""

    model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    loras: Mapping[str, str] = field(default_factory=dict)
    max_body_mb: float = 64
    max_stored_mb: float = 512
    url_seconds: float = 600
    max_buffered_mb: float = 2048
    max_connections: int = 4096
    stall_seconds: float = 30
    store_dir: str | None = None
    keep_video_seconds: float = 86_400
    cors_origins: Sequence[str] = ()
    open_metrics: bool = False
