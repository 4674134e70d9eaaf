# Classification that a CPU can train, from a `tiny` encoder.
command: finetune
task: classify
architecture: tiny
steps: 1500
batch: 32
head: {dropout: 0.1, speed: 2}
label_smoothing: 0.1
augment: {scale: [0.9, 1.1], shift: 0.02}
optimizer: {lr: 1.0e-3, warmup: 0.05, clip: 10}
log: {review_every: 500}
checkpoint: {every: 100}
tracking: {name: classifier}
