"""A part for each point of an object of a known category."""
