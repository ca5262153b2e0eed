defaults:
  - _self_
  - data: files
  - report: default
  - quiet_hydra

checkpoint: null # a file, or a pretrained model's directory or Hugging Face id
output_dir: null # null: a new directory under outputs/. In a run's directory: its evaluation/.
split: test # which of data.train, data.dev and data.test to score
beam: null # 1: greedy search. null: 1, or 16 with lm or hotwords.
lm: null # an ARPA language model over the checkpoint's tokens; asr-lm trains one
lm_weight: null # null: derived from lm, as docs/decoding.md describes
token_bonus: null # null: derived from lm and lm_weight
tune: false # choose lm_weight and token_bonus, where they are null, on data.dev
hotwords: null # a text file with a name or phrase to favour on each line
hotword_weight: null
chunk_ms: null # a streaming model's chunk duration, such as 640; null: offline
device: null # null: a GPU if there is one
batch_seconds: null # null: 60 on CPU, 600 on GPU
int8: false # true: multiply in 8-bit integers, as asr-transcribe does for a large model on a CPU

hydra:
  help:
    header: |
      Score a checkpoint: WER, CER, a file of hypotheses and an HTML report.

        asr-evaluate checkpoint=FILE data.test=PATH output_dir=DIR
