"""Compile a traced graph for devices that are not here, through jax's bindings to their plugins."""

import logging
import os
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddpx.backends.xla.runtime import cuda_plugin

# What torch_xla adds to LIBTPU_INIT_ARGS on a TPU host. tests/devices compares them with its own.
_TPU_FLAGS = (
    "--xla_tpu_use_enhanced_launch_barrier=false",
    "--xla_latency_hiding_scheduler_rerun=1",
    "--xla_tpu_prefer_async_allgather_to_allreduce=true",
    "--xla_tpu_enable_flash_attention=false",
)
_V5_FLAGS = ("--xla_enable_async_all_gather=true", "--xla_enable_async_collective_permute=true")

# What the CUDA plugin would otherwise ask the driver about an H100 SXM.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 patch: 2 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 85899345920 memory_bandwidth: 3350000000000
}
"""


@dataclass(frozen=True, kw_only=True)
class Graph:
    hlo: bytes
    # The parameters whose buffers the graph may write its outputs to.
    donated: tuple[int, ...] = ()
    # Tensors that stay on the device while the graph runs, but are none of its inputs.
    idle_bytes: int = 0
    repeats: int = 1


@dataclass(frozen=True, kw_only=True)
class Compiled:
    argument_bytes: int
    output_bytes: int
    # Outputs that take the place of donated arguments.
    aliased_bytes: int
    temporary_bytes: int
    code_bytes: int
    flops: float
    traced_text: str
    text: str
    cpu_seconds: float


def tpu_flags(generation: str) -> tuple[str, ...]:
    return _TPU_FLAGS + (_V5_FLAGS if generation.startswith("v5") else ())


def environment(platform: str, generation: str) -> dict[str, str]:
    """The variables of a process that compiles. It must touch no device and ask no metadata server."""
    variables = {
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        # Whatever the target, libtpu's count of FLOPs aborts unless this names a v5e.
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_LOG_DIR": "disabled",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    if platform == "tpu":
        # The last of two flags wins, so the user's go last.
        flags = [*tpu_flags(generation), os.environ.get("LIBTPU_INIT_ARGS", "")]
        return variables | {"LIBTPU_INIT_ARGS": " ".join(flags)}
    # Autotuning times kernels on a device.
    flags_and_plugin = {
        "XLA_FLAGS": f"{cuda_plugin.xla_flags()} --xla_gpu_autotune_level=0",
        "PJRT_NAMES_AND_LIBRARY_PATHS": f"cuda:{cuda_plugin.library()}",
    }
    return variables | flags_and_plugin


def absent_devices(platform: str, generation: str, shape: tuple[int, ...], wraps: tuple[bool, ...]) -> Any:
    from jax.experimental import topologies

    # jax logs a traceback on finding the CUDA plugin without its own CUDA kernels, which nothing here needs.
    logging.getLogger("jax").setLevel(logging.CRITICAL)
    if platform == "cuda":
        return topologies.get_topology_desc(
            "h100", "cuda", target_config=_H100, topology=f"1x{shape[0]}x{shape[1]}"
        ).devices
    return topologies.get_topology_desc(
        f"{generation}:{'x'.join(map(str, shape))}",
        "tpu",
        chip_config_name="megacore" if len(shape) == 3 else "default",
        chips_per_host_bounds=[2, 2, 1],
        wrap=list(wraps),
    ).devices


def compile_for(devices: Any, graph: Graph) -> Compiled:
    """Compile as torch_xla would: a replica on each device, in the order of their ids."""
    import jax
    import numpy as np
    from jax.extend.mlir import hlo_to_stablehlo
    from jax.interpreters import mlir
    from jax.lib import xla_extension
    from jaxlib import xla_client
    from jaxlib.mlir import ir

    started = time.process_time()
    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = len(devices), 1
    ids = np.array(sorted([device.id] for device in devices))
    options.device_assignment = xla_client.DeviceAssignment.create(ids)
    traced = xla_client.XlaComputation(graph.hlo)
    with mlir.make_ir_context():
        module = ir.Module.parse(hlo_to_stablehlo(graph.hlo))
        main: Any = ir.SymbolTable(module.operation)["main"]
        donor, donated = {"jax.buffer_donor": ir.BoolAttr.get(True)}, set(graph.donated)
        main.arg_attrs = [ir.DictAttr.get(donor if i in donated else {}) for i in range(len(main.arguments))]
        program = mlir.module_to_bytecode(module)
    with tempfile.TemporaryDirectory() as folder:
        is_tpu = devices[0].platform == "tpu"
        if not is_tpu:  # With no device, the CUDA plugin counts no FLOPs, and only dumps its result.
            options.executable_build_options.debug_options.xla_dump_to = folder
        executable = devices[0].client.compile(program, xla_client.DeviceList(tuple(devices)), options)
        if is_tpu:
            text, costs = executable.hlo_modules()[0].to_string(), executable.cost_analysis()
        else:
            text = next(Path(folder).glob("*after_optimizations.txt")).read_text()
            with warnings.catch_warnings(action="ignore"):  # Deprecated, in a version that is pinned.
                count = xla_extension.hlo_module_cost_analysis
            costs = count(jax.devices("cpu")[0].client, traced.as_hlo_module())
    memory = executable.get_compiled_memory_stats()
    return Compiled(
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        code_bytes=memory.generated_code_size_in_bytes,
        flops=costs.get("flops", 0.0),
        traced_text=traced.as_hlo_text(),
        text=text,
        cpu_seconds=time.process_time() - started,
    )
