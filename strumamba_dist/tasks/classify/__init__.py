"""One class for each cloud, also from a few shots."""
