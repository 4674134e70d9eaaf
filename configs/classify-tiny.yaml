# Classification that a CPU can train, from a `tiny` encoder.
task: classify
architecture: tiny
steps: 1500
batch: 32
head: {dropout: 0.1, speed: 4}
label_smoothing: 0.1
augment: {scale: [0.9, 1.1], shift: 0.02}
optimizer: {lr: 5.0e-4, warmup: 0.05, clip: 10}
log: {review_every: 500}
checkpoint: {every: 100}
tracking: {name: classifier}
