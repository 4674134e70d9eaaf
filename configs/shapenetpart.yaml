# ShapeNetPart part segmentation.
command: finetune
task: segment
epochs: 300
batch: 16
model: {points: 2048, tokens: 128}
head: {width: 512}
augment: {scale: [0.8, 1.25], scale_each_axis: false, shift: 0.1}
optimizer: {lr: 2.0e-4, clip: 10}
log: {every: 50, review_every: 2000}
checkpoint: {every: 2000}
tracking: {name: shapenetpart}
