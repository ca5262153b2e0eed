# LibriSpeech under data.root. Without a root, the splits named here are downloaded.
defaults:
  - files

preset: librispeech
url: https://www.openslr.org/resources/12
train: [train-clean-100]
dev: [dev-clean]
test: [test-clean]
