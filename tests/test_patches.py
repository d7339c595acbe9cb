"""ddpx leaves the process as it found it, but for the patches that the manual lists."""

import gc
import importlib
import pkgutil
import signal
import sys
import types

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.optim import optimizer

import ddpx
from ddpx.patches import LEDGER, Changes, Patch, Span
from tests.harness import ROOT, assert_close, is_xla, run_ranks
from tests.lightning.modules import ZERO_REPLAYED, Dropping, Tied, loader, trainer


def test_spans_overlap_and_a_failed_patch_leaves_nothing():
    owner = types.SimpleNamespace(kept=1)

    def change(changes, fails):
        changes.wrap(owner, "kept", lambda before: before + 1)
        changes.set(owner, "added", 0)
        assert not fails

    patch, first = Patch("", Span.RUN, "", change, per_thread=False), Changes()
    with pytest.raises(AssertionError), patch.applied(True):
        pass
    assert vars(owner) == {"kept": 1}
    first.enter_context(patch.applied(False))
    with patch.applied(False):
        first.close()
        assert vars(owner) == {"kept": 2, "added": 0}
    assert vars(owner) == {"kept": 1}
    with patch.applied(False):
        owner.kept = "another library's"
    assert vars(owner) == {"kept": "another library's"}


def functions():
    """Every function, method and property that these packages and their classes have."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("torch", "torch_xla", "_XLAC", "lightning", "multiprocessing", "sys"):
            members = dict(getattr(module, "__dict__", {}))
            classes = [each for each in members.values() if issubclass(type(each), type)]
            for owner, values in [(name, members), *((each.__qualname__, vars(each)) for each in classes)]:
                found |= {
                    (name, owner, key): value
                    for key, value in list(values.items())
                    if callable(value) or type(value) is property
                }
    return found


def settings():
    signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
    return {
        "threads": torch.get_num_threads(),
        "autograd": torch._C._is_multithreading_enabled(),
        "fast path": torch.backends.mha.get_fastpath_enabled(),
        "optimizer hooks": len(optimizer._global_optimizer_pre_hooks),
        "collector": (gc.isenabled(), list(gc.callbacks)),
        "signals": (wakeup, signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "function modes": torch._C._len_torch_function_stack(),
        "importers": list(sys.meta_path),
        "torch.xla": hasattr(torch, "xla"),
        "process group": dist.is_initialized(),
    }


def stock_results(strategy, devices):
    L.seed_everything(3, verbose=False)
    trainer(strategy, devices, gradient_clip_val=0.5).fit(module := Dropping("AdamW", lr=0.1), loader(32))
    return module.state_dict(), torch.get_rng_state(), module.to(torch.float64)(torch.ones(2, 8).double())


def replaced(before):
    now = functions()
    changed = [key for key, value in before.items() if now.get(key) is not value]
    return {owner if owner == "GRU" else name for _, owner, name in changed}  # torch_xla has a whole class.


def fit_alone(_):
    class Failing(Tied):
        def on_train_batch_end(self, *_):
            raise ValueError("a bad sample")

    expected = stock_results("auto", 1)
    before, were = functions(), settings()
    trainer(ZERO_REPLAYED, 1).fit(module := Tied("AdamW", lr=0.1), loader(32))
    with pytest.raises(ValueError, match="a bad sample"):
        trainer(ZERO_REPLAYED, 1).fit(Failing("AdamW", lr=0.1), loader(32))
    assert not [patch.name for patch in LEDGER.values() if patch.is_applied and patch.span != Span.PROCESS]
    # Those that stay stand between torch and XLA tensors alone.
    assert (left := {name for name in replaced(before) if not name.startswith("_xla_")}) == (
        {
            "_maybe_wrap_tensor",
            "_clear_pending_irs",
            "_run_cached_graph",
            "_get_graph_hash",
            "_get_foreach_kernels_supported_devices",
        }
        if is_xla()
        else set()
    ), left
    assert settings() == were
    assert_close(stock_results("auto", 1), expected, 0)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in module.parameters())

    for patch in reversed(LEDGER.values()):
        patch.undo()
    # What is left are those that `import ddpx` had made, and which are now undone too.
    made_on_import = {"__init__", "_check_and_init_precision", "_log_device_info"}
    made_on_import |= {"_verify_strategy_supports_compile", "_argument_from_env", "__torch_function__"}
    made_on_import |= {"get_tpu_env"} if "torch_xla" in sys.modules else set()
    undone = replaced(before) - {"GRU", "clip_grad_norm_", "is_bf16_supported"}
    assert undone == made_on_import, undone ^ made_on_import
    assert "ddpx" not in L.pytorch.strategies.StrategyRegistry


@pytest.mark.contract
def test_a_stock_trainer_and_plain_torch_are_the_same_after_a_fit():
    run_ranks(fit_alone, 1, join=False)


def ddp_after_ddpx(_, uses_ddpx):
    if uses_ddpx:
        trainer(ZERO_REPLAYED).fit(module := Tied(), loader(32))
        assert not any(parameter._post_accumulate_grad_hooks for parameter in module.parameters())
    return stock_results("ddp", 2)


@pytest.mark.contract
def test_lightnings_ddp_is_the_same_after_a_fit_on_two_ranks():
    assert_close(*(run_ranks(ddp_after_ddpx, 2, uses_ddpx, join=False) for uses_ddpx in (True, False)), 0)


def rows_of_the_ledger(_):
    for module in pkgutil.walk_packages(ddpx.__path__, "ddpx."):
        importlib.import_module(module.name)
    return {f"| {patch.name} | {patch.reason} |" for patch in LEDGER.values() if patch.span == Span.PROCESS}


def test_the_manual_lists_the_patches_that_stay():
    (rows,) = run_ranks(rows_of_the_ledger, 1, join=False)
    table = (ROOT / "docs/architecture.md").read_text().split("| Stays | Why |\n|---|---|\n")[1]
    assert set(table.split("\n\n")[0].splitlines()) == rows, "\n".join(sorted(rows))
