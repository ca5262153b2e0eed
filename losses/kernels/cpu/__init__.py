"""Numba kernels, and the launchers that hand them tensors."""
