"""Pretrain an encoder: `python launch/pretrain.py PRESET [key=value ...]`."""

from strumamba_dist.cli import run

if __name__ == "__main__":
    run("pretrain")
