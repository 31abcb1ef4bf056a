"""Fixed workloads, timed beside diffusers: what `calotype bench` runs."""
