"""Measure a run, and sum it up in a few lines."""

import time
from pathlib import Path
from typing import Any

import torch_xla.debug.profiler as profiler

from ddpx.parallel.buckets import Bucket
from ddpx.runtime import xla
from ddpx.step.explain import Journal, log

_FIRST_PROFILED_BATCH, _PROFILED_BATCHES = 5, 5


class RunClock:
    def __init__(self, journal: Journal, profile_dir: Path | None) -> None:
        self._journal, self._profile_dir = journal, profile_dir
        self._started = self._fetch_started = time.perf_counter()
        self._compiles, self._compile_seconds = xla.compiles(), xla.compile_seconds()
        self._cache_hits = xla.counter("PersistentCacheHit")
        self._batches = 0
        self._is_profiling = False

    def start_fetch(self) -> None:
        self._fetch_started = time.perf_counter()

    def end_fetch(self) -> None:
        self._journal.seconds["data_wait"] += time.perf_counter() - self._fetch_started

    def start_batch(self, batches_in_run: float) -> None:
        first = min(_FIRST_PROFILED_BATCH, batches_in_run - 1)
        if self._profile_dir is not None and self._batches == first:
            profiler.start_trace(str(self._profile_dir))
            self._is_profiling = True
        if self._batches == first + _PROFILED_BATCHES:
            self.stop_profile()
        self._batches += 1

    def stop_profile(self) -> None:
        if self._is_profiling:
            self._is_profiling = False
            xla.wait_for_device()
            profiler.stop_trace()

    def report(self, buckets: list[Bucket], skipped_steps: int | None) -> dict[str, Any]:
        journal, total = self._journal, time.perf_counter() - self._started
        seconds = {"total": total, "compile": xla.compile_seconds() - self._compile_seconds}
        seconds |= {name: journal.seconds[name] for name in ("trace", "data_wait", "device_wait", "step")}
        training = seconds["step"] + seconds["data_wait"]
        return {
            "graphs": journal.graphs,
            "compiles": xla.compiles() - self._compiles,
            "compile_cache_hits": xla.counter("PersistentCacheHit") - self._cache_hits,
            "graph_cuts": journal.cuts,
            "buckets": [
                {"dtype": str(b.dtype).removeprefix("torch."), "tensors": len(b.names), "bytes": b.bytes}
                for b in buckets
            ],
            "traced_calls": journal.calls["traced"],
            "replayed_calls": journal.calls["replayed"],
            "skipped_steps": skipped_steps,
            "samples_per_second": journal.calls["samples"] / training if training > 0 else 0.0,
            "seconds": seconds,
        }


def show(report: dict[str, Any]) -> None:
    seconds, graphs, buckets = report["seconds"], report["graphs"], report["buckets"]
    lines = [
        f"{report['samples_per_second']:,.1f} samples/s. Of {seconds['total']:.1f} s: "
        f"compile {seconds['compile']:.1f}, training steps {seconds['step']:.1f}, "
        f"data wait {seconds['data_wait']:.1f}. Tracing took {seconds['trace']:.1f} s.",
        f"{report['traced_calls']} calls traced, {report['replayed_calls']} replayed. "
        f"Gradient buckets: {len(buckets)}, {sum(b['bytes'] for b in buckets) / 2**20:.2f} MB.",
        f"Compiles: {report['compiles']}. Loaded from the compile cache: {report['compile_cache_hits']}.",
        *(f"  {g['name']}, at step {g['step']}, {g['seconds']:.1f} s: {g['reason']}" for g in graphs[:12]),
    ]
    if len(graphs) > 12:
        lines.append(f"  and {len(graphs) - 12} more, listed in strategy.report()")
    if others := report["compiles"] - sum(graph["compiles"] for graph in graphs):
        lines.append(f"  {others} outside the steps, from hooks, callbacks or metrics")
    if report["skipped_steps"] is not None:
        lines.append(f"Steps skipped for gradients that were not finite: {report['skipped_steps']}.")
    log.info("\n  ".join(lines))
