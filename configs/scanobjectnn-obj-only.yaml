# ScanObjectNN, objects alone.
extends: scanobjectnn-obj-bg
shard: {recipe: scanobjectnn-obj-only}
tracking: {name: scanobjectnn-obj-only}
