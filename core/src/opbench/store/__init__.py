"""What opbench keeps on disk."""
