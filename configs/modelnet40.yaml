# ModelNet40 classification, as the field runs it. It suits a user's class folders too.
command: finetune
task: classify
epochs: 300
batch: 32
model: {points: 1024, tokens: 64}
votes: 10
optimizer: {lr: 5.0e-4, clip: 10}
log: {every: 50, review_every: 1000}
checkpoint: {every: 2000}
tracking: {name: modelnet40}
