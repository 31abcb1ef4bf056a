"""Wan from a picture, and perhaps a last one: 2.1 with CLIP's view of them, 2.2 with two experts, and the 5B."""
