"""From corpora on disk to batches: readers -> table -> corpus -> sampler -> batches."""
