"""Benchmarks: each checks its results, then times them beside a baseline in the same run."""
