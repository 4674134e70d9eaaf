# ScanObjectNN, objects with their background. The clouds keep their size.
command: finetune
extends: modelnet40
model: {points: 2048, tokens: 128, normalize: false}
augment: {rotate: true, scale: [1, 1], shift: 0}
votes: 1
shard: {recipe: scanobjectnn-obj-bg}
tracking: {name: scanobjectnn-obj-bg}
