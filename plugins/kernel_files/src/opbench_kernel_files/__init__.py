"""Kernel files as ops and implementations. `opbench_kernel_files.sources` is the API for other plugins."""
