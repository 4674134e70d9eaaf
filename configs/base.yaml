# The paper's model and recipe: 15.8M parameters. Every key left out has the paper's value.
command: pretrain
epochs: 300
batch: 128
log: {every: 50, review_every: 10000}
checkpoint: {every: 2000}
