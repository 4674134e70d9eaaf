# Spatial states against plain Mamba under the three token orders, trained from scratch on a CPU.
command: ablate
pretrain: {preset: tiny}
finetune: {preset: classify-tiny, steps: 600, seeds: [0, 1]}
variants:
  states: {pretrained: false}
  plain-mamba: {pretrained: false, model: {spatial_states: false, token_conv: causal}}
  states-z: {pretrained: false, model: {token_order: z}}
  plain-mamba-z:
    pretrained: false
    model: {spatial_states: false, token_conv: causal, token_order: z}
  states-hilbert: {pretrained: false, model: {token_order: hilbert}}
  plain-mamba-hilbert:
    pretrained: false
    model: {spatial_states: false, token_conv: causal, token_order: hilbert}
