"""Series of jobs and measurements: `bench`, `scaling` and `ablate`."""
