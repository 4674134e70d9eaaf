# Sized for two CPU cores to pretrain and finetune, beside a control, in about an hour.
command: pretrain
extends: tiny
steps: 3000
model: {width: 128, depth: 6, embedder_width: 32}
log: {review_every: 1000}
