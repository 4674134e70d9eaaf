"""Distributed pretraining of the StruMamba3D encoder on point clouds."""
