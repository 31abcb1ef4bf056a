"""Random-weight pipelines in the real classes, built offline.

A builder's `size` is "tiny" (for tests), "bench" (for a CPU: a transformer of width 512) or "real": the full VAE, and
a thin text encoder of the published width. The transformer of a "real" one is small, and only its config is used.
"""
