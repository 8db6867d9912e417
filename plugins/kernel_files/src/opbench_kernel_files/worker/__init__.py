"""The loaders, which run in workers and may import torch."""
