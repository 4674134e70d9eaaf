# Part segmentation that a CPU can train, from a `tiny` encoder.
command: finetune
task: segment
architecture: tiny
steps: 400
batch: 8
head: {width: 64, dropout: 0}
augment: {scale: [0.9, 1.1], shift: 0.02}
optimizer: {lr: 3.0e-3, warmup: 0.05, clip: 10}
log: {review_every: 100}
checkpoint: {every: 100}
tracking: {name: segmenter}
