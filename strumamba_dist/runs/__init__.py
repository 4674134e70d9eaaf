"""A run's folder, the `out=` of a job. Nothing else writes its record, journal or result."""
