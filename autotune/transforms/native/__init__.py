"""Putting native kernels in the place of layers."""
