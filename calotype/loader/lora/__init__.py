"""LoRA files. `reading` takes one through its `keys`, `parts` and `matching` to this rank's `shares` of its changes.

`cache` applies those for a request, and `merge` for good.
"""
