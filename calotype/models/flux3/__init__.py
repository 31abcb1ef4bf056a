"""FLUX 3 klein, base and distilled, which diffusers has only as a modular pipeline."""
