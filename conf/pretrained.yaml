# Fine-tuning a pretrained model: these replace the defaults of the options that you leave unset.
finetune:
  vocabulary: extend
  layers: 2
tokenizer:
  units: bpe # for a replaced vocabulary; unigram leaves more clips with fewer frames than tokens
optim:
  name: adamw
  lr: 3e-4
  weight_decay: 0.01
  warmup_share: 0.1
  decay_share: 0.9
data:
  epochs: 3
  batch_seconds: 20
# Without augmentation, a CPU computes the frozen blocks once for each clip.
augment:
  time_stretch: 0
  frequency_warp: 0
  frequency_masks: 0
  time_masks_per_100_frames: 0
noise:
  share: 0
splice:
  share: 0

new_head: # further changes, for a model whose head is not supported
  finetune:
    vocabulary: replace
  optim:
    lr: 2e-3
  data:
    epochs: 8

transducer_from_ctc: # its joint starts as the CTC head, and diverges at the encoder's rate
  optim:
    head_lr_scale: 0.02
