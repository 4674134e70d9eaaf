"""Where workers run: on Ray, which no other layer imports, or on this machine's processes."""
