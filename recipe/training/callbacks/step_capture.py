"""Before the first step, capture the encoder and the optimiser, and check them against eager."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from recipe.model.conformer import ResidualDropout
from recipe.ops.packed import has_packed_kernels
from recipe.runtime.log import logger
from recipe.runtime.modes import preserve_training_modes
from recipe.training import cuda_graph
from recipe.training.config import TrainConfig
from recipe.training.datamodule import SpeechData

FRAME_BUDGET_MULTIPLE = 128
# The largest relative error of the loss and of the gradient. bfloat16 rounding alone can change a
# trained model's gradient by 15%, and in 32 bits cuDNN convolves in TF32. A graph that reads stale
# memory is wrong by about 100%.
TOLERANCE_16_BIT, TOLERANCE_32_BIT = 0.4, 0.05


def uses_cuda_graphs(config: TrainConfig, device: torch.device) -> bool:
    """The graphs hold one compiled version of a block, and all of its activations."""
    has_uniform_blocks = config.finetune.layers is None and not config.finetune.lora_rank
    is_capturable = has_uniform_blocks and not config.activation_checkpointing
    return has_packed_kernels(device) and config.compile is not False and is_capturable


@contextmanager
def _disable_dropout(model: nn.Module) -> Iterator[None]:
    """Also in a captured graph, which would draw other masks than eager code."""
    layers = [layer for layer in model.modules() if isinstance(layer, ResidualDropout)]
    with preserve_training_modes(model):
        model.eval()
        for layer in layers:
            layer.probability.zero_()
        try:
            yield
        finally:
            for layer in layers:
                layer.probability.fill_(layer.p)


class StepCapture(Callback):
    """Runs in `on_train_start`, when GradInit has finished and a checkpoint is restored."""

    def __init__(self, data: SpeechData) -> None:
        self.data = data

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.progress >= 1:
            return
        optimizer: Any = trainer.optimizers[0]
        # The reference and the fallback are padded, so that neither relies on the packed kernels.
        module.model.encoder.allows_packing = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape
        try:
            with warnings.catch_warnings(action="ignore"):  # Inductor's advice on TF32 and tuning
                encoder = self._capture_encoder(trainer, module, optimizer)
            optimizer.gradient_scale.zero_()  # so that the warm-up call is a skipped step
            (optimizer.run_update,) = cuda_graph.capture_graphs(optimizer.update)
            module.model.static_encoder, module.model.encoder.allows_packing = encoder, True
        except Exception as error:  # the compiler, Triton and CUDA raise many types
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            logger.warning(f"rank {trainer.global_rank} trains eagerly, without graphs: {reason}")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        optimizer: Any = trainer.optimizers[0]
        module.model.static_encoder, optimizer.run_update = None, optimizer.update

    def _find_largest_batch(self, module: Any) -> tuple[list[int], int]:
        """Return the indices of the batch that packs into the most frames, and their budget."""
        config, seconds = module.model.config, module.corpus.train.seconds

        def count_frames(indices: list[int]) -> int:
            samples = torch.tensor(seconds[indices] * config.features.sample_rate).long()
            return int(
                (config.count_encoder_frames(samples) + cuda_graph.EXTRA_FRAMES_PER_ROW).sum()
            )

        indices = max(self.data.train_sampler.list_longest_batches(), key=count_frames)
        frame_count = count_frames(indices)
        return indices, frame_count + -frame_count % FRAME_BUDGET_MULTIPLE

    def _capture_encoder(
        self, trainer: Trainer, module: Any, optimizer: Any
    ) -> cuda_graph.CapturedEncoder:
        model, autocast = module.model, trainer.precision_plugin.train_step_context
        indices, frame_budget = self._find_largest_batch(module)
        captured = cuda_graph.CapturedEncoder(model.encoder, frame_budget, optimizer.gradients)
        batch = self.data.get_dataset(module.corpus.train)[indices]
        features, lengths = model.augment(
            *model.features(batch.audio.to(module.device), batch.lengths),
            captured.get_max_feature_frames(len(batch.lengths)),
        )

        def run_step(encoder: Callable[..., tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
            optimizer.zero_grad()
            with _disable_dropout(model):
                with autocast():
                    encoded = encoder(features, lengths)
                    losses = model.compute_losses(*encoded, batch.targets, batch.target_lengths)
                loss = losses.sum() / (batch.target_lengths + 1).sum()
                loss.backward()
            return {"loss": loss.detach(), "gradient": optimizer.flat_gradient.clone()}

        expected = run_step(model.encoder)
        captured.capture(features, autocast)
        tolerance = TOLERANCE_16_BIT if "16" in trainer.precision else TOLERANCE_32_BIT
        for name, actual in run_step(captured).items():
            error, norm = (actual - expected[name]).norm(), expected[name].norm()
            if not error <= tolerance * norm:
                raise ValueError(f"the captured {name} differs from eager by {error / norm:.1%}")
        return captured
