# FastConformer (Rekesh et al., arXiv 2305.05084), about 109M parameters.
defaults:
  - tiny

dim: 512
layers: 17
heads: 8
feed_forward_dim: 2048
kernel_size: 9
subsampling: 8
subsampling_channels: 256
dropout: 0.1
positions: relative
separable_subsampling: true
