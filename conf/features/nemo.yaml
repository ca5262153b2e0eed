# The features of NVIDIA's Parakeet models.
defaults:
  - default

mels: 80
front_end: nemo
