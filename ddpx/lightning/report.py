"""Measure a run, and sum it up in a few lines."""

import contextlib
import time
from pathlib import Path
from typing import Any

import torch

from ddpx.backend import Backend
from ddpx.compile_stats import CompileStats
from ddpx.log import log

_FIRST_PROFILED_BATCH, _PROFILED_BATCHES = 5, 5


class RunClock:
    def __init__(self, stats: CompileStats, backend: Backend, profile_dir: Path | None) -> None:
        self._stats, self._backend, self._profile_dir = stats, backend, profile_dir
        self._started = self._fetch_started = time.perf_counter()
        self._at_start = backend.statistics()
        self._batches = 0
        self._profile = contextlib.ExitStack()

    def start_fetch(self) -> None:
        self._fetch_started = time.perf_counter()

    def end_fetch(self) -> None:
        self._stats.seconds["data_wait"] += time.perf_counter() - self._fetch_started

    def start_batch(self, batches_in_run: float) -> None:
        first = min(_FIRST_PROFILED_BATCH, batches_in_run - 1)
        if self._profile_dir is not None and self._batches == first:
            self._profile.enter_context(self._backend.profiling(self._profile_dir))
        if self._batches == first + _PROFILED_BATCHES:
            self.stop_profile()
        self._batches += 1

    def stop_profile(self) -> None:
        self._profile.close()

    def report(self, buckets: list[list[torch.nn.Parameter]], skipped_steps: int | None) -> dict[str, Any]:
        stats, total = self._stats, time.perf_counter() - self._started
        now, before = self._backend.statistics(), self._at_start
        seconds = {"total": total, "compile": now.compile_seconds - before.compile_seconds}
        seconds |= {name: stats.seconds[name] for name in ("trace", "data_wait", "device_wait", "step")}
        training = seconds["step"] + seconds["data_wait"]
        return {
            "backend": self._backend.name,
            "graphs": stats.graphs,
            "compiles": now.compiles - before.compiles,
            "compile_cache_hits": now.compile_cache_hits - before.compile_cache_hits,
            "graph_cuts": stats.graph_breaks,
            "buckets": [
                {
                    "dtype": str(trained[0].dtype).removeprefix("torch."),
                    "tensors": len(trained),
                    "bytes": sum(parameter.nbytes for parameter in trained),
                }
                for bucket in buckets
                if (trained := [parameter for parameter in bucket if parameter.requires_grad])
            ],
            "traced_calls": stats.calls["traced"],
            "replayed_calls": stats.calls["replayed"],
            "cuda_graph_calls": stats.calls["in CUDA graphs"],
            "replayed_share": _replayed_fraction(stats.calls["replayed"], stats.calls["traced"]),
            "not_replayed": dict(stats.not_replayed),
            "skipped_steps": skipped_steps,
            "samples_per_second": stats.calls["samples"] / training if training > 0 else 0.0,
            "seconds": seconds,
        }


def followed_by(earlier: dict[str, Any], evaluation: dict[str, Any]) -> dict[str, Any]:
    """Add an evaluation's report to an earlier one, whose buckets and speed stay as they were."""
    if not earlier:
        return evaluation
    counted = ["graphs", "graph_cuts", "compiles", "compile_cache_hits"]
    counted += ["traced_calls", "replayed_calls", "cuda_graph_calls"]
    seconds = {name: value + evaluation["seconds"][name] for name, value in earlier["seconds"].items()}
    both: dict[str, Any] = (
        earlier | {name: earlier[name] + evaluation[name] for name in counted} | {"seconds": seconds}
    )
    both["not_replayed"] = earlier["not_replayed"] | evaluation["not_replayed"]
    return both | {"replayed_share": _replayed_fraction(both["replayed_calls"], both["traced_calls"])}


def _replayed_fraction(replayed: int, traced: int) -> float:
    return replayed / (replayed + traced) if replayed else 0.0


def show(report: dict[str, Any]) -> None:
    is_compiled = report["backend"] == "xla" or report["graphs"]
    seconds, graphs, buckets = report["seconds"], report["graphs"], report["buckets"]
    lines = [
        f"{report['samples_per_second']:,.1f} samples/s. Of {seconds['total']:.1f} s: "
        + (f"compile {seconds['compile']:.1f}, " if is_compiled else "")
        + f"training steps {seconds['step']:.1f}, data wait {seconds['data_wait']:.1f}.",
    ]
    if buckets:
        lines.append(f"Gradient buckets: {len(buckets)}, {sum(b['bytes'] for b in buckets) / 2**20:.2f} MB.")
    replayed = f"{report['replayed_calls']} replayed ({report['replayed_share']:.0%})"
    if report["backend"] == "xla":
        lines.append(
            f"{report['traced_calls']} calls traced, {replayed}. Tracing took {seconds['trace']:.1f} s."
        )
    elif report["backend"] == "native":
        replayed += f", {count} as CUDA graphs" if (count := report["cuda_graph_calls"]) else ""
        lines.append(
            f"{report['traced_calls']} calls eager, {replayed}. Recording took {seconds['trace']:.1f} s."
        )
    if is_compiled:
        lines += [
            f"Compiles: {report['compiles']}. Loaded from the compile cache: {report['compile_cache_hits']}.",
            *(
                f"  {g['name']}, at step {g['step']}, {g['seconds']:.1f} s: {g['reason']}"
                for g in graphs[:12]
            ),
        ]
    if len(graphs) > 12:
        lines.append(f"  and {len(graphs) - 12} more, listed in strategy.report()")
    if others := report["compiles"] + report["compile_cache_hits"] - sum(g["compiles"] for g in graphs):
        lines.append(f"  {others} outside the steps, from hooks, callbacks or metrics")
    if report["skipped_steps"] is not None:
        lines.append(f"Steps skipped for gradients that were not finite: {report['skipped_steps']}.")
    log.info("\n  ".join(lines))
