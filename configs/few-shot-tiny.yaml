# Ten 5-way 10-shot episodes that a CPU can train, from a `tiny` encoder.
extends: classify-tiny
steps: 50
batch: 16
few_shot: {ways: 5, shots: 10}
optimizer: {lr: 1.0e-3}
tracking: {name: few-shot}
