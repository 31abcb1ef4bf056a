"""From a caller's arguments to a planned request. Nothing here imports torch, so it runs in the engine process."""
