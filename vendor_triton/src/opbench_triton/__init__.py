"""Triton kernels, a subpackage for each op pack. Triton is imported only when one is built."""
