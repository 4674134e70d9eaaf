# ScanObjectNN, objects alone.
command: finetune
extends: scanobjectnn-obj-bg
shard: {recipe: scanobjectnn-obj-only}
tracking: {name: scanobjectnn-obj-only}
