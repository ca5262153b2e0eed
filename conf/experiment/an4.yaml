# @package _global_
# For 39 minutes of speech and a vocabulary of 100 words. docs/results.md gives the WER.
defaults:
  - override /data: an4

data:
  epochs: 100

features:
  mels: 64

augment:
  frequency_mask_mels: 11

optim:
  decay_share: 0.9
