import torch

from recipe.model.config import AugmentConfig, EncoderConfig, FeatureConfig, ModelConfig
from recipe.model.recognizer import Recognizer

HEADS = {
    "ctc": {"_target_": "recipe.heads.CTCHead"},
    "rnnt": {
        "_target_": "recipe.heads.RNNTHead",
        "joint_dim": 8,
        "context": 2,
        "predictor_dropout": 0.1,
        "ctc_weight": 0.3,
        "max_symbols_per_frame": 3,
    },
}
AUGMENT = AugmentConfig(0.1, 0.1, 2, 4, 3.0, 8)
FASTCONFORMER = {"positions": "relative", "separable_subsampling": True}


def build_small_model(loss="ctc", subsampling=4, dropout=0.1, front_end="standard", **options):
    torch.manual_seed(0)
    encoder = EncoderConfig(8, 2, 2, 16, 5, subsampling, 4, dropout, **options)
    return Recognizer(
        ModelConfig(FeatureConfig(8000, 12, 25, 10, front_end), AUGMENT, encoder, HEADS[loss]), 5
    )


def make_small_batch(seed=0, dtype=torch.float32):
    """Return audio, lengths, targets and their lengths. The padding is loud noise."""
    generator = torch.Generator().manual_seed(seed)
    audio = torch.randn(3, 4000, generator=generator, dtype=dtype)
    targets = torch.randint(5, (3, 3), generator=generator)
    return audio, torch.tensor([4000, 1777, 2950]), targets, torch.tensor([3, 0, 2])
