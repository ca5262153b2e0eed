# A corpus on disk, read in its own layout. docs/data.md describes the layouts.
preset: files
synthetic_demo: false
root: null # the base directory of the splits' paths; null: the working directory
train: null # each split takes a path, a glob, a brace range or a list of them
dev: null # null: hold out dev_share of train
test: null
weights: null # each train entry's part of the sampled audio, as in [3,1]; null: its part of the hours
columns: # null: the default column names
  audio: null
  text: null
  offset: null
  duration: null
  end: null
  channel: null
  ignore: [] # columns that would otherwise be read as a time, a channel or a split
dev_share: 0.05
max_clip_seconds: 40
max_skipped_share: 0.1
batch_seconds: 40 # padded audio in one rank's batch
batch_cells: 2000000 # padded frames x tokens in one rank's RNN-T batch
workers: null # null: chosen from the corpus size and the core count
epochs: null # null: enough for 3,000 steps, but from 40 to 300. A `trainer.max_*` limit overrides it.
cache_dir: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/conformer-recipe
