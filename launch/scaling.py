"""Run the scaling experiments: `python launch/scaling.py [key=value ...]`."""

from strumamba_dist.cli import run

if __name__ == "__main__":
    run("scaling")
