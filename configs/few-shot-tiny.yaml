# Ten 5-way 10-shot episodes that a CPU can train, from a `tiny` encoder.
command: finetune
extends: classify-tiny
steps: 30
batch: 16
few_shot: {ways: 5, shots: 10}
head: {speed: 10}
optimizer: {lr: 2.0e-4}
tracking: {name: few-shot}
