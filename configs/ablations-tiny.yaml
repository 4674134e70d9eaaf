# The same ablations at the size that a CPU can train.
extends: ablations
pretrain: {preset: tiny}
finetune: {preset: classify-tiny}
