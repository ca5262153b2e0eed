# About 30M parameters.
defaults:
  - tiny

dim: 256
layers: 18
heads: 4
feed_forward_dim: 1024
kernel_size: 31
subsampling: 4
subsampling_channels: 256
dropout: 0.1
