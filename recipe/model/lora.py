"""Low-rank adaptation (Hu et al., arXiv 2106.09685): train `up @ down` beside a frozen weight."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipe.model.layers import Linear

UP_SUFFIX, DOWN_SUFFIX = ".lora_up", ".lora_down"


class LoRALinear(Linear):
    """Shares the weight and bias of `base`. Its output is initially that of `base`."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.lora_down = nn.Parameter(torch.randn(rank, self.in_features) * self.in_features**-0.5)
        self.lora_up = nn.Parameter(torch.zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_down), self.lora_up)


def add_lora_adapters(module: nn.Module, rank: int) -> None:
    """Freeze `module`, and give each of its linear layers a trainable adapter."""
    module.requires_grad_(False)
    for name, layer in list(module.named_modules()):
        if isinstance(layer, nn.Linear):
            module.set_submodule(name, LoRALinear(layer, rank))


def load_merged_weights(module: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load a state dict without adapters. Any adapters of `module` then add nothing."""
    own_weights = module.state_dict().items()
    adapters = {
        n: torch.zeros_like(w) for n, w in own_weights if n.endswith((UP_SUFFIX, DOWN_SUFFIX))
    }
    module.load_state_dict(adapters | weights)


def merge_lora_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict of the equivalent model without adapters."""
    merged = dict(weights)
    for layer in [name.removesuffix(UP_SUFFIX) for name in weights if name.endswith(UP_SUFFIX)]:
        up, down = merged.pop(layer + UP_SUFFIX), merged.pop(layer + DOWN_SUFFIX)
        merged[f"{layer}.weight"] = weights[f"{layer}.weight"].cpu().addmm(up.cpu(), down.cpu())
    return merged
