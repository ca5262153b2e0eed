name: adamw
lr: 2e-3
weight_decay: 0.05
warmup_share: 0.08 # of the run: the rate rises, holds, then falls to zero
decay_share: 0.6
head_lr_scale: 1 # the head's learning rate, relative to lr
