"""FLUX.2 klein, and its KV variant, whose references are computed once and stored."""
