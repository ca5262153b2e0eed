"""Initialise a transducer from a CTC head, so that it knows tokens that fine-tuning never shows."""

import torch
from torch import Tensor

from recipe.heads.base import Head
from recipe.heads.rnnt import RNNTHead

FRAME_SCALE = 0.25  # keeps the joint's tanh nearly linear
REPEAT_PENALTY = 20.0  # in logits
RIDGE_FRACTION = 0.1  # of the mean eigenvalue
RELU_OFFSET = 3.0  # the predictor's ReLU is linear for embeddings within this many deviations


def _find_token_directions(weight: Tensor) -> Tensor:
    """Return for each row of `weight` an input that raises its logit by 1, and others little."""
    centered = weight - weight.mean(0)
    gram = centered.T @ centered
    gram.diagonal().add_(RIDGE_FRACTION * gram.diagonal().mean())
    directions = torch.linalg.solve(gram, centered.T).T
    responses = (directions * centered).sum(1, keepdim=True)
    return directions / responses.clamp(min=responses.mean() / 2)  # a new token's is near 0


@torch.no_grad()
def initialize_from_auxiliary_ctc(head: Head) -> None:
    """Make the joint's logits those of CTC, less REPEAT_PENALTY for the previous token.

    The penalty replaces CTC's merging of repeats. This needs a transducer with an auxiliary CTC
    head and a joint as wide as the encoder. Any other `head` is unchanged.
    """
    if not isinstance(head, RNNTHead) or (ctc := head.ctc) is None:
        return
    if head.output.weight.shape != ctc.output.weight.shape:
        return
    weight, predictor = ctc.output.weight, head.predictor
    identity, directions = torch.eye(weight.shape[1]), _find_token_directions(weight)
    directions[head.blank] = 0
    gain = -REPEAT_PENALTY * FRAME_SCALE * directions.std()
    predictor.embedding.weight.copy_(directions / directions.std())
    predictor.mix.weight.zero_()[:, -len(identity) :] = identity  # the last token alone
    predictor.mix.bias.fill_(RELU_OFFSET)
    predictor.output.weight.copy_(gain * identity)
    predictor.output.bias.fill_(-gain * RELU_OFFSET)
    head.project.weight.copy_(FRAME_SCALE * identity)
    head.project.bias.zero_()
    head.output.weight.copy_(weight / FRAME_SCALE)
    head.output.bias.copy_(ctc.output.bias)
