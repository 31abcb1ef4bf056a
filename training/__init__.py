"""Trains and scores the `demo` checkpoint. `scenes` and `checker` import without torch."""
