# CMU's AN4 under data.root, or downloaded. Dev is six speakers of the official training set.
defaults:
  - files

preset: an4
url: https://github.com/cmusphinx/an4/archive/b567d132.tar.gz
train: train
dev: dev
test: test
