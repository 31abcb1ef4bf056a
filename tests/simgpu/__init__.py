"""A simulated CUDA device on which the real engine runs, in any build of torch. docs/gpu.md says what it models.

`runtime.install` puts one process on it, and the classes of `runners` put an engine's workers on it.
"""
