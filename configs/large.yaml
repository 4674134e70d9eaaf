# Twice the width and depth of `base`.
command: pretrain
extends: base
model: {width: 768, depth: 24, drop_path: 0.2}
optimizer: {lr: 5.0e-4}
