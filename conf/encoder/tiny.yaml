# About 0.6M parameters.
dim: 96
layers: 4
heads: 4
feed_forward_dim: 192
kernel_size: 15
subsampling: 4
subsampling_channels: 32
dropout: 0.1
positions: rotary # or relative, which trains padded and eager on a GPU
separable_subsampling: false # depthwise-separable convolutions after the first
subsampling_norm: true # these two LayerNorms are absent from an imported Parakeet model
depthwise_norm: true
streaming: false # chunked attention, causal convolution and causal features
left_context_frames: 64 # streaming: the encoder frames before a chunk that its attention reads
