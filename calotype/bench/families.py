"""The native families that a benchmark can build."""

from typing import NamedTuple


class Family(NamedTuple):
    """Keys of `checkpoints.BUILDERS` and of `published.MODELS`, and the workload that has one request."""

    builder: str
    published: str
    workload: str = "single"


FAMILIES = {
    "qwen-image-2.1": Family("qwen-image-2.1", "qwen-image-2.1"),
    "qwen-image": Family("qwen-image", "qwen-image"),
    "flux1": Family("flux1", "flux1-dev"),
    "flux2": Family("flux2", "flux2-dev"),
    "flux2-klein": Family("flux2-klein", "klein-4b"),
    "flux2-klein-kv": Family("flux2-klein-kv", "klein-9b"),
    "flux3": Family("flux3-distilled", "flux3"),
    "z-image": Family("z-image", "z-image"),
    "krea2": Family("krea2", "krea2"),
    "wan": Family("wan", "wan-1.3b", "video"),
    "wan-i2v": Family("wan-i2v", "wan-i2v-14b", "video"),
    "anyflow-far": Family("anyflow-far", "wan-1.3b", "video"),
}
