"""The release matrix, its checks and its upload."""
