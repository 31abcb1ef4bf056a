"""Wan 2.1 and 2.2 text-to-video: full self-attention, and cross-attention over text that is stored once."""
