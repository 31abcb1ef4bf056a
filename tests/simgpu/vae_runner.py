"""A runner for the few tests that can afford the VAE's kernels in Triton's interpreter."""

from tests.simgpu.runners import WithValues


class WithFusedVae(WithValues):
    interprets_vae = True
