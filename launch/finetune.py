"""Finetune an encoder: `python launch/finetune.py PRESET encoder=MODEL [key=value ...]`."""

from strumamba_dist.cli import run

if __name__ == "__main__":
    run("finetune")
