# A model for real data that a CPU can train.
command: pretrain
steps: 1500
batch: 32
model: {width: 96, depth: 4, states: 8, embedder_width: 16, geometry_width: 8, drop_path: 0}
objective: {decoder_depth: 2}
# Five epochs are too few to overfit, so the augmentation is mild.
augment: {scale: [0.8, 1.25], shift: 0.05}
optimizer: {lr: 2.0e-3, warmup: 0.05}
log: {review_every: 500}
checkpoint: {every: 100}
