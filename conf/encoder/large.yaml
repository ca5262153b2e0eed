# About 118M parameters.
defaults:
  - tiny

dim: 512
layers: 19
heads: 8
feed_forward_dim: 2048
kernel_size: 31
subsampling: 4
subsampling_channels: 256
dropout: 0.1
