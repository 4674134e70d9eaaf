# `base` on tiles of large scans. Raw files in data= are cut into tiles first.
command: pretrain
extends: base
shard: {tile_points: 32768}
batch: 8
model: {points: 16384, tokens: 1024, patch_radius: 0.03}
# Patches a third as wide have a tenth of the Chamfer distance, so this keeps the balance.
objective: {consistency_weight: 0.00005}
# Survey data has a true up and true proportions, but no front.
augment: {rotate: true, scale: [0.8, 1.25], scale_each_axis: false, shift: 0.05}
tracking: {name: scene-encoder}
