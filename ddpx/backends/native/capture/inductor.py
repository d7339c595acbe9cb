"""Compiles the pieces of a tape with inductor. Only `compile=True` imports this."""

import contextlib
import gc
import hashlib
import importlib.util
import itertools
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder, exc
from torch._inductor.fx_passes import post_grad

from ddpx.backends.native.capture import unfused
from ddpx.backends.native.capture.program import GraphBuilder, Piece
from ddpx.backends.native.capture.recorder import as_strided_from
from ddpx.backends.native.capture.tape import Layout, Node, Value, values_in
from ddpx.backends.native.capture.tensors import storage_of
from ddpx.capture.recording import aliasing
from ddpx.errors import DDPXError
from ddpx.patches import Changes, Span, patch

aten = torch.ops.aten

_CONFIG = {
    # Inductor takes a step for inference, and would move work towards its uses, which keeps more alive.
    "reorder_for_locality": False,
    # It would change the layout of the forward pass alone, and transpose for each gradient.
    "layout_optimization": False,
    # It would take `x * 0` for 0, and so hide an infinity.
    "joint_graph_constant_folding": False,
}
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_WINDOWS = (aten.as_strided.default, as_strided_from)
_BY_STRIDES = (*_WINDOWS, aten.view.dtype, aten.view_as_complex.default)
# By a hash of their code and their inputs' layouts. Blocks between host calls are often equal.
_compiled: dict[str, Callable[..., Sequence[Tensor]]] = {}


def require_compiler(device: torch.device) -> None:
    otherwise = "or leave out compile=True and torch.compile, which replay does not need."
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            raise DDPXError(f"Compiling for a GPU needs Triton. Run `pip install triton`, {otherwise}")
        if not any(map(shutil.which, filter(None, (os.getenv("CC"), "gcc", "clang")))):
            raise DDPXError(f"Triton needs a C compiler. Run `apt install gcc`, {otherwise}")
        return
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        raise DDPXError(
            f"Compiling for a CPU needs a C++ compiler. Run `apt install g++` or set CXX, {otherwise}"
        ) from None


def _channels_last(layout: Layout) -> Layout:
    _, channels, height, width = layout.shape
    return layout._replace(strides=(height * width * channels, 1, width * channels, channels))


def _is_image(value: Any) -> bool:
    return isinstance(value, Value) and value.layout is not None and len(value.layout.shape) == 4


def _views(value: Value) -> Iterator[Node]:
    while value.view is not None:
        yield value.view
        value = next(value.view.operands)


class Layouts:
    """Images that pass through convolutions are channels-last, unless something depends on their strides."""

    def __init__(self, pieces: Sequence[Piece], results: Sequence[Value]) -> None:
        nodes = [node for piece in pieces for node in piece.nodes]
        self.written = {base for node in nodes for base in node.writes}
        # What the caller or a host call takes has its recorded strides when it leaves a piece.
        self._leaving = {each.base for each in results}
        self._leaving.update(each for piece in pieces if piece.is_host_call for each in piece.inputs)
        # These have them from the start, since their views must be the recorded ones.
        self.fixed: set[Value] = set()
        for value in itertools.chain.from_iterable(node.operands for node in nodes):
            targets = [view.target for view in _views(value)]
            if any(
                each in _BY_STRIDES or (each in _RESHAPES and value.base in self.written) for each in targets
            ):
                self.fixed.add(value.base)
        self._images: set[Value] = set()
        for node in (node for piece in pieces if not piece.is_host_call for node in piece.nodes):
            if node.target in _CONVOLUTIONS or not self._images.isdisjoint(node.operands):
                self._images.update(each for each in values_in(node.results) if _is_image(each))

    def between_pieces(self, base: Value) -> Layout:
        assert base.layout is not None
        is_free = base in self._images and base not in self.fixed and base not in self._leaving
        return _channels_last(base.layout) if is_free else base.layout


def _keeps_positions(node: Node) -> bool:
    """Whether no element of a result comes from one other position of an operand."""
    target: Any = node.target
    is_total = not any(each.layout and each.layout.shape for each in values_in(node.results))
    return unfused.is_elementwise(node) or "batch_norm" in target._opname or (is_total and not node.writes)


def _staged_inputs(piece: Piece) -> list[Value]:
    """Inductor may overwrite an input that it has yet to read elsewhere, as in `q[1:] = q[:-1].clone()`.

    Such an input is worked on as a copy, which is stored back afterwards.
    """
    written = {base for node in piece.nodes for base in node.writes}
    rearranged = {
        each.base
        for node in piece.nodes
        for each in node.operands
        if each.base in written and (each.view is not None or not _keeps_positions(node))
    }
    return [each for each in piece.inputs if each in rearranged]


def _window(base: Tensor, source: Tensor, shape: list[int], strides: list[int], offset: int = 0) -> Tensor:
    """Inductor counts the offset of `as_strided` from the start of the storage, even if none is given."""
    if base.dtype != source.dtype:
        raise NotImplementedError("it calls as_strided on a view of another dtype")
    return base.as_strided(shape, strides, int(source.storage_offset()) + offset)


class _Builder(GraphBuilder):
    def __init__(self, piece: Piece, layouts: Layouts, staged: list[Value]) -> None:
        super().__init__()
        self._layouts, self._rounding = layouts, unfused.relying_on_rounding(piece)
        self._token: fx.Node | None = None
        # Uninitialized tensors, whose values an operator that fills them does not need.
        self._blank: set[Value] = set()
        for index, value in enumerate(piece.inputs):
            self.known[value] = self.graph.placeholder(f"input{index}")
        for value in staged:
            copy = self.graph.call_function(aten.clone.default, (self.known[value],))
            self.known[value] = self._laid_out(copy, layouts.between_pieces(value))
        for node in piece.nodes:
            self.add(node)
            self._blank.difference_update(node.writes)
            for value in values_in(node.results):
                if value in layouts.fixed:
                    self.known[value] = self._laid_out(self.known[value], value.layout)  # type: ignore[arg-type]
                if node.target in (aten.empty_like.default, aten.empty.memory_format):
                    self._blank.add(value)
        outputs = [self._laid_out(self.known[each], layouts.between_pieces(each)) for each in piece.outputs]
        self.graph.output([*outputs, *map(self.known.get, staged), *filter(None, [self._token])])

    def _laid_out(self, tensor: fx.Node, layout: Layout) -> fx.Node:
        """Inductor drops the copy where the strides are right already."""
        shape, strides, dtype, device = layout
        if len(shape) < 2 or 0 in strides:
            return tensor
        options: Any = {"dtype": dtype, "device": device}
        empty = self.graph.call_function(aten.empty_strided.default, (shape, strides), options)
        return self.graph.call_function(aten.copy.default, (empty, tensor))

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> fx.Node:
        if node.target in _RESHAPES and node.args[0].base not in self._layouts.written:
            return self.graph.call_function(aten.reshape.default, args)
        if node.target in _WINDOWS:
            return self.graph.call_function(_window, (self.known[node.args[0].base], *args))
        if node.target in _CONVOLUTIONS:
            pairs = zip(node.args, args, strict=True)
            args = tuple(self._as_image(given) if _is_image(value) else given for value, given in pairs)
        if unfused.is_needed(node) or node in self._rounding:
            made, self._token = unfused.add_call(self.graph, node, self.node_of, self._blank, self._token)
            return made
        return super().call(node, args, kwargs)

    def _as_image(self, tensor: fx.Node) -> fx.Node:
        return self.graph.call_function(
            aten.contiguous.default, (tensor,), {"memory_format": torch.channels_last}
        )


@patch("inductor's test for a needless copy", Span.STEP, "It ignores offsets, on which `as_strided` depends.")
def _keeping_offsets(changes: Changes) -> None:
    def around(same_meta: Callable[[fx.Node, fx.Node], bool]) -> Callable[[fx.Node, fx.Node], bool]:
        def is_same(*nodes: fx.Node) -> bool:
            return same_meta(*nodes) and len({each.meta["val"].storage_offset() for each in nodes}) == 1

        return is_same

    changes.wrap(post_grad, "same_meta", around)


@contextlib.contextmanager
def _as_torch_compile_finds_it() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.enable()
    try:
        with (
            torch._C._EnableTorchFunction(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            torch.random.fork_rng([]),
        ):
            yield
    finally:
        if not was_enabled:
            gc.disable()


class _CompiledPiece:
    def __init__(self, function: Callable[..., Sequence[Tensor]], piece: Piece, staged: list[Value]) -> None:
        self._function, self._count = function, len(piece.outputs)
        self._staged = list(map(piece.inputs.index, staged))
        # Inductor gives equal tensors one memory. These outputs share that of an input or an earlier output.
        self._repeats: list[int] | None = None

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        results = self._function(*inputs)
        outputs = list(results[: self._count])
        if self._repeats is None:
            firsts = aliasing(map(storage_of, (*inputs, *outputs)))[len(inputs) :]
            self._repeats = [index for index, first in enumerate(firsts) if first != len(inputs) + index]
        for index in self._repeats:
            outputs[index] = Layout.of(outputs[index]).empty().copy_(outputs[index])
        if self._staged:
            # One that is only another input's values must be read before that input is overwritten.
            storages = set(map(storage_of, inputs))
            values = [
                each.clone() if storage_of(each) in storages else each for each in results[self._count :]
            ]
            torch._foreach_copy_([inputs[index] for index in self._staged], values[: len(self._staged)])
        return outputs


def compile_piece(piece: Piece, layouts: Layouts) -> Callable[[list[Any]], Sequence[Any]]:
    module = fx.GraphModule({}, _Builder(piece, layouts, staged := _staged_inputs(piece)).graph)
    given = list(map(layouts.between_pieces, piece.inputs))
    key = hashlib.sha256(f"{module.code}{given}{torch.get_num_threads()}".encode()).hexdigest()
    if key not in _compiled:
        # Its kernels have the number of threads written in, and only a setting is part of its cache's key.
        config = _CONFIG | {"cpp.threads": torch.get_num_threads()}
        with _as_torch_compile_finds_it(), _keeping_offsets.applied():
            _compiled[key] = torch._inductor.standalone_compile(
                module,
                list(map(Layout.empty, given)),
                dynamic_shapes="from_example_inputs",
                options={"config_patches": config},
            )
    return _CompiledPiece(_compiled[key], piece, staged)


def cache_misses() -> int:
    return counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_bypass"]
