"""One function for each job, with typed settings. The commands call these."""
