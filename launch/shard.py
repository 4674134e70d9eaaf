"""python launch/shard.py SOURCE DEST [key=value ...]"""

from strumamba_dist.cli import run

if __name__ == "__main__":
    run("shard")
