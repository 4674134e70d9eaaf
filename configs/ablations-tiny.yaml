# The same ablations at the size that a CPU can train.
command: ablate
extends: ablations
pretrain: {preset: tiny}
finetune: {preset: classify-tiny}
