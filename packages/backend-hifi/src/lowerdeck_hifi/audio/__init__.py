"""Fourier transforms as FFTs, with the framing, window, mel bands and logarithm around them."""
