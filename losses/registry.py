"""Registration of the `torch.ops.conformer_losses` operators, and of code that is not traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

# `torch.library.custom_op` is avoided: its first call imports the compiler, which takes seconds.
LIBRARY = torch.library.Library("conformer_losses", "DEF")
Function = TypeVar("Function", bound=Callable[..., Any])


def define_operator(
    implementation: Callable[..., Any], schema: str, fake_implementation: Callable[..., Any]
) -> Any:
    """Register and return an operator. `fake_implementation` gives its output shapes."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, exclude_from_compiler(implementation), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", fake_implementation, lib=LIBRARY)
    return getattr(getattr(torch.ops, LIBRARY.ns), name).default


def exclude_from_compiler(function: Function) -> Function:
    """Keep `torch.compile` out of `function` and its callees when they run after a graph break.

    Unlike `torch.compiler.disable`, this imports nothing and adds no time to a call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
