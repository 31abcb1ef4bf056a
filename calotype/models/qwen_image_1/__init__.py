"""Qwen-Image 1 with image-to-image and inpainting, and its Edit and Edit-Plus models."""
