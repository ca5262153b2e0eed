# @package _global_
# For eight GPUs. The model and masks follow NeMo's large Conformer-CTC
# (examples/asr/conf/conformer/conformer_ctc_bpe.yaml), and the rate is about its schedule's peak.
defaults:
  - librispeech_100
  - override /encoder: large

data:
  train: [train-clean-100, train-clean-360, train-other-500]
  dev: [dev-clean, dev-other]
  test: [test-clean, test-other]
  epochs: 120
augment:
  time_masks_per_100_frames: 0.8 # ten in a typical clip
optim:
  lr: 1e-3
  warmup_share: 0.1
