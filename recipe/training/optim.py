"""The optimiser and its learning-rate schedule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recipe.errors import RecipeError
from recipe.training.update_rules import AdamWRule, MuonRule, SGDRule, UpdateRule

# By `optim.name`: the rule of the encoder's matrices, and that of all other weights.
UPDATE_RULES: dict[str, tuple[type[UpdateRule], type[UpdateRule]]] = {
    "muon": (MuonRule, AdamWRule),
    "adamw": (AdamWRule, AdamWRule),
    "sgd": (SGDRule, SGDRule),
}
GRADIENT_ALIGNMENT = 8  # elements; fused kernels vectorise only aligned tensors


@dataclass
class OptimConfig:
    name: str
    lr: float
    weight_decay: float
    warmup_share: float
    decay_share: float
    head_lr_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.name not in UPDATE_RULES:
            raise RecipeError(f"optim.name must be muon, adamw or sgd, not {self.name!r}")
        for name in ("lr", "weight_decay", "warmup_share", "decay_share", "head_lr_scale"):
            if not 0 <= getattr(self, name) < math.inf:
                raise RecipeError(f"optim.{name} must be 0 or more, not {getattr(self, name)}")

    def get_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, from 0 to 1, through the run."""
        warmup_factor = progress / self.warmup_share if self.warmup_share else 1
        decay_factor = (1 - progress) / self.decay_share if self.decay_share else 1
        return self.lr * max(min(warmup_factor, 1, decay_factor), 0)


def _split_head_groups(
    groups: list[dict[str, Any]], encoder_weights: set[nn.Parameter], lr_scale: float
) -> list[dict[str, Any]]:
    return [
        group
        | options
        | {"params": [w for w in group["params"] if (w in encoder_weights) == is_encoder]}
        for is_encoder, options in ((True, {}), (False, {"lr_scale": lr_scale}))
        for group in groups
    ]


class DeviceOptimizer(torch.optim.Optimizer):
    """Normalises, clips and applies a gradient, or skips a non-finite one, all on the device.

    Every tensor that `update` touches keeps its address, so a CUDA graph can replay it. Each
    weight's `.grad` is a view of `flat_gradient`, which ranks sum in one collective.
    """

    # GradScaler then sets `grad_scale`, and leaves unscaling and skipping to `step`.
    _step_supports_amp_scaling = True

    def __init__(
        self, model: nn.Module, encoder: nn.Module, config: OptimConfig, max_norm: float | None
    ) -> None:
        matrices = {layer.weight for layer in encoder.modules() if isinstance(layer, nn.Linear)}
        weights: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in weights if w in matrices], "orthogonal": True},
            {"params": [w for w in weights if w.ndim > 1 and w not in matrices]},
            {"params": [w for w in weights if w.ndim < 2], "weight_decay": 0.0},
        ]
        if config.head_lr_scale != 1:  # otherwise the groups are those of older checkpoints
            groups = _split_head_groups(groups, set(encoder.parameters()), config.head_lr_scale)
        super().__init__(groups, {"lr": config.lr, "weight_decay": config.weight_decay})
        self.max_norm = max_norm or math.inf

        sizes = [weight.numel() + -weight.numel() % GRADIENT_ALIGNMENT for weight in weights]
        self.flat_gradient = weights[0].new_zeros(sum(sizes))
        self.gradients = {
            weight: part[: weight.numel()].view_as(weight)
            for weight, part in zip(weights, self.flat_gradient.split(sizes), strict=True)
        }
        matrix_rule, other_rule = UPDATE_RULES[config.name]
        self.rules: list[tuple[UpdateRule, float, float]] = []
        for group in self.param_groups:
            if members := group["params"]:
                rule_class = matrix_rule if group.get("orthogonal") else other_rule
                rule = rule_class(members, [self.gradients[weight] for weight in members])
                self.state.update(rule.state)
                self.rules.append((rule, group["weight_decay"], group.get("lr_scale", 1)))

        self.learning_rate, self.gradient_scale, self.loss_sum, self.gradient_norm = (
            weights[0].new_zeros((), dtype=torch.float32) for _ in range(4)
        )
        self.run_update: Callable[[], None] = self.update  # or a graph's replay of it
        self.zero_grad()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.flat_gradient.zero_()
        if next(iter(self.gradients)).grad is None:  # as after `Module.zero_grad`
            for weight, gradient in self.gradients.items():
                weight.grad = gradient

    def set_step_inputs(self, learning_rate: float, gradient_scale: float, loss: Tensor) -> None:
        """The next step multiplies the gradient by `gradient_scale`. A scale of 0 skips it."""
        for group in self.param_groups:
            group["lr"] = learning_rate
        self.learning_rate.fill_(learning_rate)
        self.gradient_scale.fill_(gradient_scale)
        self.loss_sum.copy_(loss)

    @torch.no_grad()
    def update(self) -> None:
        norm = torch.nn.utils.get_total_norm(self.gradients.values())
        self.gradient_norm.copy_(norm * self.gradient_scale)
        is_usable = (self.gradient_norm + self.loss_sum).isfinite() & (self.gradient_scale > 0)
        clip_factor = (self.max_norm / (self.gradient_norm + 1e-12)).clamp(max=1)
        self.flat_gradient.mul_((self.gradient_scale * clip_factor).where(is_usable, 0))
        skip = (~is_usable).float()
        for rule, weight_decay, scale in self.rules:
            rule.apply(self.learning_rate * scale, weight_decay, skip)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            self.gradient_scale /= loss_scale
        self.run_update()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in place. The hyperparameters stay those of this run's config."""
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, saved in state_dict["state"].items():
            for name, tensor in self.state.get(weights[index], {}).items():
                tensor.copy_(saved[name])
