from strumamba_dist.cli import run

run()
