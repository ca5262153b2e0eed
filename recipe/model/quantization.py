"""Linear layers that multiply in 8-bit integers, for inference on an x86 CPU.

Weights have a scale per output, and inputs a range per frame, so an utterance's quantisation does
not depend on its batch. A few input channels are far larger than the rest, whatever the audio.
Each channel is therefore centred and rescaled first (SmoothQuant, Xiao et al., arXiv 2211.10438).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_INPUT = 255
MAX_WEIGHT = 63  # without VNNI, a CPU adds two products in 16 bits, which must not saturate
EPSILON = 1e-12


def has_int8_kernels(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def _compute_input_scales(weight: Tensor, inputs: Tensor) -> Tensor:
    """Return the factor for each input channel that balances its range with its weights'."""
    deviations, norms = inputs.std(0), weight[::4].square().mean(0).sqrt()
    # A channel that is inactive in `inputs` may be active in other speech.
    deviations = deviations.clamp(min=deviations.mean() + EPSILON)
    return (norms.clamp(min=0.1 * norms.mean() + EPSILON) / deviations).sqrt()


class Int8Linear(nn.Module):
    """Approximates `layer`, given (N, in_features) examples of its `inputs`."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__()
        means, self.input_scales = inputs.mean(0), _compute_input_scales(layer.weight, inputs)
        self.input_shifts = -means * self.input_scales
        self.bias = F.linear(means, layer.weight, layer.bias)
        weight = layer.weight / self.input_scales
        self.scales = torch.maximum(weight.amax(1), -weight.amin(1)) / MAX_WEIGHT + EPSILON
        codes = weight.div_(self.scales[:, None]).round_()
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.weight_sums = codes.sum(1) * self.scales
        self.packed_weight = torch.ops.onednn.qlinear_prepack(codes.to(torch.int8), None)

    def forward(self, x: Tensor) -> Tensor:
        """With rows = step * codes + minimum: step * (codes @ W) + minimum * sum(W) + bias."""
        rows = torch.addcmul(self.input_shifts, x.flatten(0, -2), self.input_scales)
        minimum = rows.amin(1, keepdim=True)
        step = (rows.amax(1, keepdim=True) - minimum) / MAX_INPUT + EPSILON
        torch.addcmul(0.5 - minimum / step, rows, 1 / step, out=rows)
        codes = rows.short().byte()  # twice as fast as one conversion
        product = torch.ops.onednn.qlinear_pointwise.default(
            *(codes, 1.0, 0),  # the input, its scale and its zero point
            *(self.packed_weight, self.scales, self.zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),  # a float32 output, with no fused operator
        )
        torch.addcmul(self.bias, product, step, out=product)
        return product.addcmul_(minimum, self.weight_sums).unflatten(0, x.shape[:-1])


@torch.no_grad()
def quantize_encoder(encoder: nn.Module, features: Tensor, lengths: Tensor) -> None:
    """Replace the blocks' linear layers, given one utterance of speech to calibrate on.

    `encoder` can then only run inference, on the CPU.
    """
    inputs: dict[nn.Module, Tensor] = {}

    def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs[layer] = arguments[0].flatten(0, -2)

    blocks = encoder.get_submodule("blocks")
    names = [name for name, layer in blocks.named_modules() if isinstance(layer, nn.Linear)]
    for name in names:
        blocks.get_submodule(name).register_forward_pre_hook(record_input)
    encoder(features, lengths)
    for name in names:  # one at a time, so that each float32 weight is released
        layer: Any = blocks.get_submodule(name)
        blocks.set_submodule(name, Int8Linear(layer, inputs.pop(layer)))
