"""Readers for PNG and TIFF images, which return the stored pixel values without rescaling them."""
