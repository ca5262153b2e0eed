"""After the last step: choose between the best and the averaged weights, and test the result."""

from lightning import Trainer

from recipe.checkpoint.format import read_checkpoint
from recipe.data.corpus import Corpus
from recipe.model.lora import load_merged_weights
from recipe.training.callbacks.checkpoints import BestCheckpoint
from recipe.training.callbacks.weight_averaging import WeightAveraging
from recipe.training.datamodule import SpeechData
from recipe.training.module import SpeechModule


def _needs_dev_utterances(corpus: Corpus) -> bool:
    """Return whether the results show more of dev than the WER that best.ckpt stores."""
    has_dev_sets = corpus.dev is not None and len(corpus.dev.set_names) > 1
    return has_dev_sets or corpus.tokenizer.normalizer.keeps_formatting or not corpus.test


def run_final_evaluation(
    trainer: Trainer,
    module: SpeechModule,
    data: SpeechData,
    best: BestCheckpoint,
    averaging: WeightAveraging,
) -> float | None:
    """Leave the best model's utterances in `module`, and return the averaged weights' dev WER."""
    has_validation, averaged_wer = module.corpus.dev and trainer.limit_val_batches, None
    if not has_validation:
        best.save(trainer)
    else:
        trainer.validate(module, data, verbose=False)
        if averaging.snapshot_count > 1:
            averaging.copy_average_to(module)
            trainer.validate(module, data, verbose=False)
            averaged_wer = module.stats.dev_wer
    best_weights = read_checkpoint(best.path)["state_dict"] if trainer.is_global_zero else {}
    load_merged_weights(module, trainer.strategy.broadcast(best_weights))
    if has_validation and module.stats.dev_wer != best.best_wer:
        if _needs_dev_utterances(module.corpus):
            trainer.validate(module, data, verbose=False)
        else:
            del module.utterances["dev"]
    if module.corpus.test:
        trainer.test(module, data, verbose=False)
    return averaged_wer
