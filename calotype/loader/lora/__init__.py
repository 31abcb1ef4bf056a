"""LoRA files: `keys` and `parts` read one, `matching` finds its layers in a model, and `cache` and `merge` use it."""
