"""Page hashes, for planners outside the package."""

from calotype.inputs.hashing import Block, digest, page_hashes

__all__ = ["Block", "digest", "page_hashes"]
