# Few-shot ModelNet40. The field also reports few_shot.ways=10 and few_shot.shots=20.
command: finetune
extends: modelnet40
epochs: 150
few_shot: {ways: 5, shots: 10}
votes: 1
optimizer: {warmup: 0.067}
tracking: {name: few-shot}
