"""Compile the Triton kernels without a GPU, as the launchers would call them.

Run `python -m benchmarks.gpu_kernels`. It prints registers, spills and tensor-core use, and each
workload's launches, arithmetic and traffic. It measures no time.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.gpu_work import count_work
from benchmarks.losses import Row, describe_workload, make_loss, run_second_order_step, run_step
from benchmarks.measure import print_table
from benchmarks.workloads import CTC, JOINT, PUBLISHED_JOINT, RNNT, Workload
from losses import kernels
from losses.kernels.triton import joint
from recipe.ops.packed import pack_features

# Bytes per block. 80 covers Ampere and Ada.
MAX_SHARED_MEMORY = {80: 99 << 10, 90: 227 << 10}
MULTIPROCESSOR_COUNT = 132
ENCODER_SHAPES = [
    (head_dim, dtype) for dtype in (torch.bfloat16, torch.float32) for head_dim in (64, 40, 24, 256)
]


@contextmanager
def record_compiled_kernels(capability: int) -> Iterator[list[Any]]:
    """Let launchers run on CPU tensors, and compile each kernel instead of launching it."""
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton caches kernels per device
        get_current_stream=lambda _: 0,
    )
    compiled, original_run = [], JITFunction.run

    def compile_only(kernel: Any, *args: Any, **options: Any) -> None:
        compiled.append(original_run(kernel, *args, **options | {"warmup": True}))

    triton.runtime.driver.set_active(driver)
    with patch.object(JITFunction, "run", compile_only):
        yield compiled


def compile_kernels(
    workload: Workload, capability: int, *, second_order: bool
) -> tuple[Row, list[Any]]:
    inputs, batch = workload.make_inputs("cpu")
    with (
        record_compiled_kernels(capability) as compiled,
        patch.dict(kernels.BACKENDS, cpu=kernels.BACKENDS["cuda"]),
        patch.object(joint, "get_device_properties", lambda _: (capability, MULTIPROCESSOR_COUNT)),
    ):
        if second_order:
            run_second_order_step(
                make_loss(workload, batch), inputs, [torch.ones_like(x) for x in inputs]
            )
        else:
            run_step(make_loss(workload, batch), inputs)
    return describe_workload(workload, batch), compiled


def get_resource_usage(kernel: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "shared": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }


def describe_kernels(compiled: list[Any], capability: int) -> Row:
    usages = [(kernel.name, get_resource_usage(kernel)) for kernel in Counter(compiled)]
    for name, usage in usages:
        if usage["shared"] > MAX_SHARED_MEMORY[capability]:
            raise AssertionError(f"{name} needs {usage['shared']} bytes of shared memory")
    tensor_core_kernels = {name for name, usage in usages if usage["tensor_cores"]}
    return {
        "Launches": len(compiled),
        "Max registers": max(usage["registers"] for _, usage in usages),
        "Spills": ", ".join(
            f"{name} ({usage['spilled']} B)" for name, usage in usages if usage["spilled"]
        )
        or "none",
        "On tensor cores": ", ".join(sorted(tensor_core_kernels)) or "-",
    }


def make_variant_workloads() -> Iterator[Workload]:
    """Yield the dtypes, lane counts and unaligned sizes that the benchmarks do not reach."""
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        name = str(dtype).removeprefix("torch.")
        yield Workload("joint", name, 2, 501, (9, 9), (5, 5), 100, dtype, 0.1)
        yield Workload("joint", name, 2, 1024, (9, 9), (5, 5), 512, dtype, 0.1)
        for token_count, class_count in ((200, 5001), (500, 101), (1000, 32), (2100, 5)):
            tokens = token_count, token_count
            yield Workload("ctc", name, 1, class_count, tokens, tokens, dtype=dtype)
            yield Workload("rnnt", name, 1, class_count, (3, 3), tokens, dtype=dtype)


def build_rows(workloads: list[Workload], capability: int, *, second_order: bool) -> Iterator[Row]:
    for workload in workloads:
        row, compiled = compile_kernels(workload, capability, second_order=second_order)
        yield row | describe_kernels(compiled, capability)


def build_encoder_rows(shapes: list[tuple[int, torch.dtype]], capability: int) -> Iterator[Row]:
    """Compile packed attention and convolution, forward and backward, for each head size."""
    layout = pack_features(torch.zeros(1, 9, 1), torch.tensor([9]), 1, 128).layout
    for head_dim, dtype in shapes:
        make_input = partial(torch.zeros, dtype=dtype, requires_grad=True)
        with record_compiled_kernels(capability) as compiled:
            x = layout.attend(make_input(1, 128, 2, 4, head_dim), make_input(1, 128, 4, head_dim))
            parameters = make_input(4 * head_dim, 1, 31, 1), make_input(4 * head_dim)
            layout.convolve(x.flatten(2), *parameters).sum().backward()
        yield {"Head size": head_dim, "Type": dtype} | describe_kernels(compiled, capability)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, default=90, choices=list(MAX_SHARED_MEMORY))
    parser.add_argument("--second-order", action="store_true")
    parser.add_argument("--small", action="store_true", help="one workload per loss, with B = 2")
    parser.add_argument("--variants", action="store_true", help="other dtypes and block sizes")
    parser.add_argument("--encoder", action="store_true", help="the encoder's kernels instead")
    options = parser.parse_args()
    if options.encoder:
        print_table(
            build_encoder_rows(ENCODER_SHAPES[: 1 if options.small else None], options.capability)
        )
        sys.exit()
    workloads = CTC + RNNT + JOINT + PUBLISHED_JOINT
    if options.small:
        workloads = [workload.reduce_batch() for workload in (CTC[2], RNNT[0], PUBLISHED_JOINT[0])]
    if options.variants:
        workloads = list(make_variant_workloads())
    rows = build_rows(workloads, options.capability, second_order=options.second_order)
    if not (options.second_order or options.small or options.variants):
        rows = (row | count_work(workload) for row, workload in zip(rows, workloads, strict=True))
    print_table(rows)
