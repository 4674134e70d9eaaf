"""The StruMamba3D encoder, its decoder and its weight files."""
