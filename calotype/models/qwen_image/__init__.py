"""Qwen-Image 2.1: one stream of text, references and target under a block-causal mask."""
