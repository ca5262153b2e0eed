defaults:
  - _self_
  - data: demo
  - features: default
  - augment: default
  - noise: default
  - text: default
  - tokenizer: default
  - encoder: tiny
  - loss: ctc
  - optim: muon
  - trainer: default
  - logger: tensorboard
  - callbacks: none
  - init: default
  - report: default
  - experiment: null
  - quiet_hydra

seed: 0
output_dir: null # null: a new directory under outputs/. An existing run in it is resumed.
checkpoint_minutes: 10
gradinit: null # +gradinit=true learns a scale per tensor before training; see `init`
compile: null # null: compile and replay CUDA graphs on a GPU, stay eager on a CPU
activation_checkpointing: false # recompute each block in the backward pass, to save memory
average_share: 0.2 # of the run, at its end, whose mean weights are tried on dev; 0: none
# Of an auxiliary CTC loss on the characters of word or subword tokens.
character_ctc_weight: null # null: 0.3 for CTC from scratch on up to 10 hours, else 0

splice: # new sentences from the words of a batch
  share: 0.6 # of the utterances
  below_hours: 10 # a larger training set is left as it is

finetune:
  # A checkpoint, or a pretrained model such as nvidia/parakeet-ctc-0.6b. It also sets features,
  # encoder and loss. A pretrained model changes other defaults too: see conf/pretrained.yaml.
  checkpoint: null
  vocabulary: keep # or extend, which adds missing characters, or replace
  freeze_encoder: false
  layers: null # train the head and this many top blocks; null: the whole encoder
  lora_rank: 0 # train adapters of this rank in those blocks, instead of their weights

hydra:
  help:
    header: |
      Train a Conformer. With no options it trains on bundled synthetic speech.

        asr-train loss=rnnt data=files data.train=PATH data.dev=PATH output_dir=DIR
