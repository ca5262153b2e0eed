# About 10M parameters.
defaults:
  - tiny

dim: 160
layers: 16
heads: 4
feed_forward_dim: 640
kernel_size: 31
subsampling: 4
subsampling_channels: 128
dropout: 0.1
