"""What a plan found, for people and for scripts."""

import dataclasses
import json
import textwrap
from dataclasses import dataclass, field

from ddpx.backends.xla.planning.compiler import Compiled, Graph
from ddpx.planning.hlo import Collective

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    graphs: list[Graph]
    cuts: list[str]
    fallbacks: list[str]
    parameters: int


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on one chip while one graph runs. `peak` is the sum of all but `donated`."""

    peak: int
    # Parameters, optimizer state, buffers and the batch.
    state: int
    # The part of the state that is updated in place, and so counted once.
    donated: int
    new_outputs: int
    temporaries: int
    program: int

    @classmethod
    def of(cls, graph: Graph, compiled: Compiled) -> "Memory":
        # Not the compiler's own peak, which leaves out a GPU's temporaries.
        parts = {
            "state": compiled.argument_bytes + graph.idle_bytes,
            "new_outputs": compiled.output_bytes - compiled.aliased_bytes,
            "temporaries": compiled.temporary_bytes,
            "program": compiled.code_bytes,
        }
        return cls(peak=sum(parts.values()), donated=compiled.aliased_bytes, **parts)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Figures are for one chip and one update. If the step does not compile, `error` says why."""

    target: str
    chip: str
    chips: int
    usable_bytes: int
    parameters: int
    graphs: int
    cuts: list[str]
    fallbacks: list[str]
    error: str | None = None
    memory: Memory | None = None
    flops: float | None = None
    traced_collectives: list[Collective] = field(default_factory=list)
    compiled_collectives: list[Collective] = field(default_factory=list)
    compile_cpu_seconds: float | None = None
    suggestions: list[str] = field(default_factory=list)
    # Of the bytes gathered, the share that the schedule runs beside matrix products.
    overlapped_gathers: float | None = None
    # If it does not fit: the overrides with which it was planned again, and did.
    fitting_overrides: list[str] = field(default_factory=list)

    @property
    def compiles(self) -> bool:
        return self.error is None

    @property
    def fits(self) -> bool:
        return self.memory is not None and self.memory.peak <= self.usable_bytes

    def to_json(self) -> str:
        verdict = {"format_version": FORMAT_VERSION, "compiles": self.compiles, "fits": self.fits}
        return json.dumps(verdict | dataclasses.asdict(self), indent=2)

    def __str__(self) -> str:
        verdict = (
            "compiles and fits" if self.fits else "does not fit" if self.compiles else "does not compile"
        )
        lines = [f"{self.target} ({self.chips} x {self.chip}): the step {verdict}.", ""]
        if self.error is not None:
            lines += [textwrap.indent(self.error, "  "), ""]
        for title, values in self._rows().items():
            lines += [f"{title if i == 0 else '':<22}{value}" for i, value in enumerate(values or ["none"])]
        if self.suggestions:
            lines += ["", "What to change:", *(f"- {text}" for text in self.suggestions)]
        return "\n".join(lines)

    def _rows(self) -> dict[str, list[str]]:
        rows = {"Parameters": [f"{self.parameters:,}"]}
        if (memory := self.memory) is not None:
            share = memory.peak / self.usable_bytes
            rows |= {
                "Peak memory a chip": [f"{_size(memory.peak)} of {_size(self.usable_bytes)} ({share:.0%})"],
                "  state and batch": [f"{_size(memory.state)}, of which {_size(memory.donated)} is donated"],
                "  new outputs": [_size(memory.new_outputs)],
                "  temporaries": [_size(memory.temporaries)],
                "  program": [_size(memory.program)],
                "FLOPs a step a chip": [f"{self.flops:.3g}"],
                "Collectives traced": list(map(_describe, self.traced_collectives)),
                "  after compiling": list(map(_describe, self.compiled_collectives)),
                "Compile": [f"{self.compile_cpu_seconds:.0f} s of CPU time"],
            }
        if self.overlapped_gathers is not None:
            rows["Gathers overlapped"] = [f"{self.overlapped_gathers:.0%} of their bytes run beside products"]
        return rows | {
            "Graphs": [str(self.graphs)],
            "Graph breaks": self.cuts,
            "CPU fallbacks": self.fallbacks,
        }


def _size(count: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count} B"


def _describe(calls: Collective) -> str:
    return f"{calls.count} x {calls.kind} among {calls.group_size}, {_size(calls.bytes)} in all"
