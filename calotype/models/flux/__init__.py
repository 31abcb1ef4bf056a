"""FLUX.1: dev and schnell with image-to-image and inpainting, Kontext and Fill."""
