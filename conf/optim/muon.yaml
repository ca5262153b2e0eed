# Muon for the encoder's matrices, AdamW for the rest.
defaults:
  - adamw

name: muon
lr: 8e-3
weight_decay: 0.2
