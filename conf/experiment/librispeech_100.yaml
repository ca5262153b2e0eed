# @package _global_
# For one GPU. The model, masks, rate and epochs follow ESPnet's Conformer-CTC recipe for
# train-clean-100 (egs2/librispeech_100/asr1/conf/tuning/train_conformer_ctc.yaml).
defaults:
  - override /data: librispeech
  - override /encoder: medium
  - override /optim: adamw

data:
  train: [train-clean-100]
  batch_seconds: 600
  epochs: 60
features:
  mels: 80
augment:
  frequency_mask_mels: 27
  time_masks_per_100_frames: 0.4 # five in a typical clip,
  time_mask_frames: 60 # each up to 5% of it
tokenizer:
  units: bpe
  size: 256
optim:
  lr: 2e-3
  weight_decay: 0.01
  warmup_share: 0.2
