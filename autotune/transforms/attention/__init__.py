"""Recognizing attention, and computing it in the runtime's fused kernels."""
