"""TileLang kernels, a subpackage for each op pack. TileLang is imported only when one is built."""
