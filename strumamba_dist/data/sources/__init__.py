"""From a folder to a stream of clouds: listing, layouts, recipes and tiling."""
