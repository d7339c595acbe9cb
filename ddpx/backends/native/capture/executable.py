"""Runs a tape: operator by operator or through inductor, and on a GPU as CUDA graphs."""

import dataclasses
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ddpx.backends.native.capture import generators, program
from ddpx.backends.native.capture.cuda_graphs import GraphedPieces, NoRoom, Pool, ResultBuffers
from ddpx.backends.native.capture.program import Values
from ddpx.backends.native.capture.tape import Node, Tape
from ddpx.compile_stats import CompileStats


def _operator_that_raised(error: BaseException) -> Any:
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((each for each in reversed(owners) if isinstance(each, torch._ops.OpOverload)), None)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Executable:
    """It holds no tensor of the step's, so recordings with equal tapes share one."""

    def __init__(self, tape: Tape, pool: Pool | None, stats: CompileStats) -> None:
        self._tape, self._pool, self._stats = dataclasses.replace(tape, constants={}), pool, stats
        idle = generators.idle_calls(tape)
        self._needed = [node for node in tape.nodes if node not in idle]
        self._viewing = program.viewing(tape.results)
        self._has_views = any(each.view is not None for each in tape.results)
        self.runs, self.is_compiled = 0, False
        self._split(self._needed)

    def _split(self, nodes: Sequence[Node]) -> None:
        waiting = self._pool.synchronizing if self._pool else ()
        self._pieces = program.split(
            nodes, self._tape.results, lambda n: n.is_host_call or n.target in waiting
        )
        if self._pool is not None:
            self._graphed = GraphedPieces(self._pieces, self._tape, self._pool)

    def compile(self, name: str) -> None:
        from ddpx.backends.native.capture import inductor

        # Idle calls stay, since they keep inductor from merging a recomputation with the first pass.
        self._split(self._tape.nodes)
        self.is_compiled, layouts = True, inductor.Layouts(self._pieces, self._tape.results)
        pieces = [each for each in self._pieces if not each.is_host_call]
        try:
            if any(len(self._tape.overlapping & {*each.inputs}) > 1 for each in pieces):
                raise NotImplementedError("it writes to one of two tensors that share memory")
            functions = [inductor.compile_piece(piece, layouts) for piece in pieces]
        except Exception as error:
            cause = _first_line(error)
            self._stats.note_graph_break(f"The {name} is replayed as it is, since inductor failed: {cause}.")
            return
        for piece, function in zip(pieces, functions, strict=True):
            piece.function = function

    def run(self, values: Values, buffers: ResultBuffers) -> list[Tensor]:
        self.runs += 1
        with program.below_autograd():
            if not self._run_graphs(values, buffers):
                for piece in self._pieces:
                    piece.run(values)
        if self._has_views:
            with torch.no_grad():
                self._viewing.run(values)
        return [values[each.number] for each in self._tape.results]

    def _run_graphs(self, values: Values, buffers: ResultBuffers) -> bool:
        if self._pool is None:
            return False
        try:
            captured = self._graphed.prepare(values)
        except (NoRoom, torch.OutOfMemoryError):
            self._pool.programs.clear()
            self._go_without("their memory would leave too little for a step that is not replayed")
            return False
        except Exception as error:
            operator = _operator_that_raised(error)
            in_graphs = {node.target for each in self._pieces if not each.is_host_call for node in each.nodes}
            if operator in in_graphs:
                self._pool.synchronizing.add(operator)
                self.is_compiled = False
                self._split(self._needed)
            else:
                self._go_without(f"a capture failed: {_first_line(error)}")
            return False
        if captured is not None:
            self._stats.calls["in CUDA graphs"] += 1
            captured.run(values, buffers)
        return captured is not None

    def _go_without(self, reason: str) -> None:
        self._pool = None
        del self._graphed
        self._stats.say_once(f"A step is replayed without CUDA graphs, since {reason}.")
