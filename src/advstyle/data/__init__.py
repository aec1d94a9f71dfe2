"""Data set catalogs, and the decoding, caching, splitting, sampling and validation of their images."""
