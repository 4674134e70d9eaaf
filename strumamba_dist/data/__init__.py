"""Point files, data set layouts, shards and the order in which samples are read."""
