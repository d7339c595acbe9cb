"""Run the training steps that ddpx exported to this folder, on whatever device jax has.

It needs jax and numpy. Where PyTorch can use the same device, it also times the same models in PyTorch.
"""

import argparse
import gc
import importlib
import importlib.util
import json
import math
import os
import re
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
STEPS = 2
_SAMPLES_A_TENSOR = 512
# How many times as far from float64's result as eager PyTorch is, and what is close enough in any case.
_MOST_ERROR = {"32-true": (10, 1e-5), "bf16-mixed": (3, 1e-3)}
Result = dict[str, Any]


def seeded(name: str, shape: list[int], below: int | None = None) -> Any:
    """`RandomState` gives the same numbers in every version of numpy."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    if below is not None:
        return random.randint(below, size=shape).astype(np.int64)
    if len(shape) == 1:
        return (name.endswith("weight") + random.uniform(-0.1, 0.1, shape)).astype(np.float32)
    bound = 2 if name == "inputs" else math.prod(shape[1:]) ** -0.5
    return random.uniform(-bound, bound, shape).astype(np.float32)


def result_of(losses: list[float], before: Mapping[str, Any], after: Mapping[str, Any]) -> Result:
    """The losses, and a sample of how far each parameter moved."""
    moves = []
    for name in sorted(after):
        every = max(1, after[name].size // _SAMPLES_A_TENSOR) | 1
        new, old = (np.ravel(each[name])[::every].astype(np.float64) for each in (after, before))
        moves.append(new - old)
    return {"losses": np.array(losses), "moves": np.concatenate(moves)}


def error_of(result: Result, exact: Result) -> float:
    errors = [np.linalg.norm(result[key] - exact[key]) / np.linalg.norm(exact[key]) for key in exact]
    return float(np.max(errors))


def _torch_step(
    models: Any, model: str, values: Any, device: str, precision: str, mode: str = "plain"
) -> Any:
    """Timed runs get what a careful user gives PyTorch: channels last and a fused optimizer."""
    import torch

    with warnings.catch_warnings(action="ignore"):  # Of a newer switch, which older releases lack.
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, mode != "plain"
    network, (inputs, targets) = models.build(models.CASES[model], values, device, precision)
    if mode != "plain" and inputs.dim() == 4:
        network, inputs = (each.to(memory_format=torch.channels_last) for each in (network, inputs))
    optimizer = models.CASES[model].optimizer(network.parameters(), fused=mode != "plain" or None)
    forward: Any = partial(models.loss_of, network, precision=precision)
    forward = torch.compile(forward) if mode == "compiled" else forward
    return network, lambda: models.update(forward(inputs, targets), network.parameters(), optimizer)


def eager_result(models: Any, model: str, values: Any, device: str, precision: str) -> Result:
    network, step = _torch_step(models, model, values, device, precision)
    losses = [step().item() for _ in range(STEPS)]
    return result_of(
        losses, values, {name: p.detach().cpu().numpy() for name, p in network.named_parameters()}
    )


def _as_function(text: str, donated: list[int]) -> Any:
    """The module's `main`, as a function that jax compiles."""
    import jax
    from jax.extend.core import Primitive
    from jax.interpreters import mlir
    from jaxlib.mlir import ir

    kinds = {"i1": "bool", "bf16": "bfloat16", "f": "float", "i": "int", "ui": "uint"}
    outputs = []
    for spec in re.findall(r"tensor<(\w+)>", re.findall(r"func.func @main.*-> (.*) \{", text)[0]):
        *shape, kind = spec.split("x")
        dtype = kinds.get(kind) or re.sub(r"\D+", lambda letters: kinds[letters[0]], kind)
        outputs.append(jax.core.ShapedArray(tuple(map(int, shape)), jax.numpy.dtype(dtype)))

    def lower(context: Any, *operands: Any) -> Any:
        from jaxlib.mlir.dialects import func

        module = ir.Module.parse(text)
        main: Any = ir.SymbolTable(module.operation)["main"]
        types = list(main.type.results)
        name = mlir.merge_mlir_modules(context.module_context.module, "step", module)
        return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), operands).results

    step = Primitive("step")
    step.multiple_results = True
    step.def_abstract_eval(lambda *_: outputs)
    mlir.register_lowering(step, lower)
    return jax.jit(step.bind, donate_argnums=donated)


def _milliseconds(step: Callable[[], Any], seconds: float) -> float:
    """The median of five rounds, after a warm-up. Each ends by reading its last loss."""

    def round_of(count: int) -> float:
        started = time.perf_counter()
        float([step() for _ in range(count)][-1])
        return (time.perf_counter() - started) / count

    round_of(3)
    count = max(1, int(seconds / 5 / round_of(2)))
    return 1000 * float(np.median([round_of(count) for _ in range(5)]))


def _run_graph(folder: Path, case: dict[str, Any], values: Any, stored: Any, seconds: float) -> Any:
    import jax

    def first_value(index: int, source: str, shape: list[int], dtype: str) -> Any:
        value = (
            np.zeros(shape) if source == "zeros" else stored[f"input{index}"] if source == "stored" else None
        )
        return jax.device_put(np.asarray(values[source] if value is None else value, jax.numpy.dtype(dtype)))

    state = [first_value(index, **each) for index, each in enumerate(case["inputs"])]
    function = _as_function((folder / f"{case['name']}.mlir").read_text(), [i for _, i in case["feeds"]])

    def step() -> Any:
        outputs = function(*state)
        for output, index in case["feeds"]:
            state[index] = outputs[output]
        return outputs[case["loss"]]

    started = time.perf_counter()
    losses = [float(step()) for _ in range(STEPS)]
    compiling = time.perf_counter() - started
    sources = {each["source"]: index for index, each in enumerate(case["inputs"])}
    after = {name: np.asarray(state[sources[name]]) for name in values if name not in ("inputs", "targets")}
    return result_of(losses, values, after), compiling, _milliseconds(step, seconds)


def _judge(folder: Path, case: dict[str, Any], device: str | None, options: Any) -> tuple[bool, list[str]]:
    values = {name: seeded(name, **recipe) for name, recipe in case["seeded"].items()}
    stored, precision = np.load(folder / f"{case['name']}.npz"), case["precision"]
    ours, compiling, milliseconds = _run_graph(folder, case, values, stored, options.seconds)
    models = device and importlib.import_module("models")
    if "eager_moves" in stored:
        eager, exact = ({key: stored[f"{each}_{key}"] for key in ours} for each in ("eager", "exact"))
    elif device:
        eager, exact = (
            eager_result(models, case["model"], values, device, p) for p in (precision, "float64")
        )
    else:
        eager = exact = {}
    verdict = ["not compared", "", ""]
    if exact:
        errors, (factor, floor) = [error_of(each, exact) for each in (ours, eager)], _MOST_ERROR[precision]
        verdict = [
            "pass" if errors[0] <= max(factor * errors[1], floor) else "FAIL",
            *(f"{e:.1e}" for e in errors),
        ]
    times = [f"{compiling:.1f}", f"{milliseconds:.2f}"]
    for mode in ("eager", "compiled"):
        if device and mode in options.beside:
            gc.collect()
            step = _torch_step(models, case["model"], values, device, precision, mode)[1]
            times.append(f"{_milliseconds(step, options.seconds):.2f}")
        else:
            times.append("")
    if device == "cuda":
        sys.modules["torch"].cuda.empty_cache()
    return verdict[0] != "FAIL", [case["name"], *verdict, *times]


def _device_for_torch(platform: str) -> str | None:
    if platform == "tpu" or importlib.util.find_spec("torch") is None:
        return None
    return (
        "cpu"
        if platform == "cpu"
        else "cuda"
        if importlib.import_module("torch").cuda.is_available()
        else None
    )


def main() -> int:
    folder = Path(__file__).parent
    manifest = json.loads((folder / "steps.json").read_text())
    if manifest["format_version"] != FORMAT_VERSION:
        sys.exit("steps.json is from another release than this script. Export the folder again.")
    cases = {case["name"]: case for case in manifest["cases"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, help="default: all, but on a CPU the small ones")
    parser.add_argument("--beside", nargs="*", choices=("eager", "compiled"), default=["eager", "compiled"])
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the device too.
    os.environ["XLA_FLAGS"] = f"{manifest['flags']} {os.environ.get('XLA_FLAGS', '')}".strip()
    import jax

    jax.config.update("jax_enable_x64", True)
    first = jax.devices()[0]
    device = _device_for_torch(first.platform)
    torch = f", torch {importlib.import_module('torch').__version__}" if device else ""
    print(f"ddpx {manifest['ddpx']}'s graphs on {first.device_kind}, jax {jax.__version__}{torch}\n")
    print("| Step | Result | Off by | Eager is off by | Compile, s | Graph, ms | Eager, ms | Compiled, ms |")
    print("|---" * 8 + "|")
    passed = True
    for name in options.cases or [
        n for n, c in cases.items() if first.platform != "cpu" or not c["is_large"]
    ]:
        try:
            is_right, row = _judge(folder, cases[name], device, options)
        except Exception as error:  # The other steps still have something to say.
            is_right, row = (
                False,
                [name, f"FAIL: {type(error).__name__}: {' '.join(str(error).split())[:600]}"],
            )
        print(f"| {' | '.join(row)} |", flush=True)
        passed &= is_right
    print('\n"Off by" is the relative error of the losses or the updates, against PyTorch in float64.')
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
