"""Parallel execution of a kernel's jobs on torch's OpenMP thread pool.

A second pool, such as Numba's, would compete with torch's threads, which busy-wait between
operations. Numba's pool also aborts in a forked process. If torch has no OpenMP, the jobs run on
the calling thread.
"""

import ctypes
import os
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types

from losses.kernels.cpu.simd import intrinsic

# The address of GOMP_parallel, the pool size, and the number of threads that run jobs.
ThreadConfig = tuple[int, int, int]
# In tensor elements. Below this, waking a thread takes longer than its work.
MIN_ELEMENTS_PER_THREAD = 40_000

_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
_GOMP_PARALLEL_ADDRESS = ctypes.cast(_gomp_parallel, ctypes.c_void_p).value or 0
_has_thread_pool = bool(_GOMP_PARALLEL_ADDRESS)


def _forget_thread_pool() -> None:
    global _has_thread_pool
    _has_thread_pool = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_thread_pool)  # a child has no OpenMP threads


def get_thread_config(job_count: int, element_count: int) -> ThreadConfig:
    if element_count < 2 * MIN_ELEMENTS_PER_THREAD or job_count < 2 or not _has_thread_pool:
        return _GOMP_PARALLEL_ADDRESS, 1, 1
    pool_size = torch.get_num_threads()
    thread_count = min(pool_size, job_count, element_count // MIN_ELEMENTS_PER_THREAD)
    return _GOMP_PARALLEL_ADDRESS, pool_size, thread_count


@intrinsic
def parallel_for(
    typing_context: Any, thread_config: Any, job_count: Any, body: Any, arguments: Any
) -> Any:
    """Call `body(job, thread, *arguments)` for each job. Threads take jobs from a counter."""
    body_signature = body.get_call_type(typing_context, (types.intp, types.intp, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, pool_size, thread_count = cgutils.unpack_tuple(builder, values[0])
        zero, int32 = cgutils.intp_t(0), ir.IntType(32)
        # Shared by the threads: thread counter, job counter, thread count, job count, arguments.
        fields = cgutils.make_anonymous_struct(
            builder, [zero, zero, thread_count, values[1], values[3]]
        )
        shared_state = cgutils.alloca_once_value(builder, fields)

        name = builder.module.get_unique_name("work")
        worker = ir.Function(
            builder.module, ir.FunctionType(ir.VoidType(), [shared_state.type]), name
        )
        worker.linkage = "internal"
        worker_builder = ir.IRBuilder(worker.append_basic_block())
        field_pointers = [
            cgutils.gep_inbounds(worker_builder, worker.args[0], 0, index) for index in range(5)
        ]
        fetch_block, run_block, exit_block = (worker.append_basic_block() for _ in range(3))
        thread = worker_builder.atomic_rmw("add", field_pointers[0], cgutils.intp_t(1), "monotonic")
        worker_builder.cbranch(
            worker_builder.icmp_signed("<", thread, worker_builder.load(field_pointers[2])),
            fetch_block,
            exit_block,
        )
        worker_builder.position_at_end(fetch_block)
        job = worker_builder.atomic_rmw("add", field_pointers[1], cgutils.intp_t(1), "monotonic")
        worker_builder.cbranch(
            worker_builder.icmp_signed("<", job, worker_builder.load(field_pointers[3])),
            run_block,
            exit_block,
        )
        worker_builder.position_at_end(run_block)
        compiled = body.dispatcher.get_compile_result(body_signature)
        context.add_linking_libs([compiled.library])
        body_arguments = [
            job,
            thread,
            *cgutils.unpack_tuple(worker_builder, worker_builder.load(field_pointers[4])),
        ]
        context.call_internal_no_propagate(
            worker_builder, compiled.fndesc, body_signature, body_arguments
        )
        worker_builder.branch(fetch_block)
        worker_builder.position_at_end(exit_block)
        worker_builder.ret_void()

        is_parallel = builder.icmp_signed(">", thread_count, thread_count.type(1))
        with builder.if_else(is_parallel) as (multi_threaded, single_threaded):
            # Start the whole pool: OpenMP terminates the threads that a smaller team does not use.
            with multi_threaded:
                function_type = ir.FunctionType(
                    ir.VoidType(), [worker.type, shared_state.type, int32, int32]
                )
                parallel = builder.inttoptr(address, function_type.as_pointer())
                builder.call(
                    parallel, [worker, shared_state, builder.trunc(pool_size, int32), int32(0)]
                )
            with single_threaded:
                builder.call(worker, [shared_state])
        return context.get_dummy_value()

    return types.none(thread_config, types.intp, body, arguments), generate
