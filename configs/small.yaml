# The largest model that is meant for two CPU cores.
command: pretrain
extends: tiny
steps: 3000
model: {width: 128, depth: 6, embedder_width: 32}
log: {review_every: 1000}
