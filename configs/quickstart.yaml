# Generated shapes and a very small model: the whole job, with Ray and ZeRO, on any machine.
command: pretrain
extends: tiny
workers: 2
zero: 2
# Two workers can share one core, but not one GPU.
device: cpu
generated: {count: 600, points: 512}
steps: 300
batch: 16
model: {width: 64, depth: 2, points: 512, tokens: 32, patch_radius: 0.2}
objective: {decoder_depth: 1}
optimizer: {lr: 4.0e-3}
log: {review_every: 100}
