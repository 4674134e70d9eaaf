# ScanObjectNN, the hardest split.
extends: scanobjectnn-obj-bg
shard: {recipe: scanobjectnn-pb-t50-rs}
tracking: {name: scanobjectnn-pb-t50-rs}
