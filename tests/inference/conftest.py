import numpy as np
import pytest
import torch

from recipe.checkpoint.format import build_model_metadata, load_model, write_checkpoint
from recipe.model.recognizer import Recognizer
from tests.fixtures.make import rescale_output_layer


@pytest.fixture
def streaming_checkpoint(checkpoint, tmp_path):
    """Write an untrained streaming model with the sizes and the tokenizer of `checkpoint`."""
    loaded = load_model(checkpoint)
    config, tokenizer = loaded.model.config, loaded.tokenizer
    config.encoder.streaming, config.encoder.left_context_frames = True, 20
    torch.manual_seed(0)
    model = Recognizer(config, len(tokenizer))
    rescale_output_layer(model, tokenizer.pieces.index("\u2581"))
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    metadata = build_model_metadata(config, tokenizer, np.array([4.0]))
    write_checkpoint(metadata | {"state_dict": weights}, path := tmp_path / "streaming.ckpt")
    return path
