"""The first-run checks: fast paths against plain ones, on the user's own device."""
