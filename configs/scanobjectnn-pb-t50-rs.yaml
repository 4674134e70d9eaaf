# ScanObjectNN, the hardest split.
command: finetune
extends: scanobjectnn-obj-bg
shard: {recipe: scanobjectnn-pb-t50-rs}
tracking: {name: scanobjectnn-pb-t50-rs}
