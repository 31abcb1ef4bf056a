"""FLUX.2 dev: klein's transformer, with embedded guidance and Mistral as its text encoder."""
