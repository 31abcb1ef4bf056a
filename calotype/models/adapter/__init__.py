"""Any diffusers pipeline, run whole."""
