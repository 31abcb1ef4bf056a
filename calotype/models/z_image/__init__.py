"""Z-Image and Z-Image Turbo, with image-to-image and inpainting."""
