"""The layers that families build their transformers from. They hide sharding, LoRA and packing."""
