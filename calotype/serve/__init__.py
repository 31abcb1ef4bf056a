"""`calotype serve`: a lasting engine for the programs of this host and, with the `serve` extra, for HTTP callers."""
