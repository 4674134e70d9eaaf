# The paper's ablations, for `strumamba ablate`. Choose some with only=[full,one-direction].
command: ablate
pretrain: {preset: base}
finetune: {preset: scanobjectnn-pb-t50-rs}
variants:
  full: {}
  no-pretraining: {pretrained: false}
  masked-modelling-alone: {objective: {consistency_weight: 0}}
  consistency-0.002: {objective: {consistency_weight: 0.002}}
  consistency-0.02: {objective: {consistency_weight: 0.02}}
  consistency-2: {objective: {consistency_weight: 2}}
  no-offset-terms: {model: {offset_terms: false}}
  no-input-terms: {model: {input_terms: false}}
  no-token-conv: {model: {token_conv: none}}
  no-state-conv: {model: {state_conv: false}}
  one-direction: {model: {bidirectional: false}}
  no-adaptive-update: {model: {adaptive_update: false}}
  z-order: {model: {token_order: z}}
  hilbert-order: {model: {token_order: hilbert}}
  plain-mamba: {model: {spatial_states: false, token_conv: causal}}
  plain-mamba-z-order: {model: {spatial_states: false, token_conv: causal, token_order: z}}
  plain-mamba-hilbert-order:
    model: {spatial_states: false, token_conv: causal, token_order: hilbert}
