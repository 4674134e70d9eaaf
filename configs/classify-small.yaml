# Classification from a `small` encoder.
command: finetune
extends: classify-tiny
architecture: small
steps: 2000
log: {review_every: 1000}
