"""Autocast that was written for another device. The oracle is eager PyTorch on the CPU."""

import torch
import torch_xla
from torch.utils.checkpoint import checkpoint

import ddpx
from tests.harness import assert_close, run_ranks


def written_for(kind):
    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=kind, cast_inputs=torch.float32)
        def forward(context, x):
            return x @ x

    class AsCalled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=kind)
        def forward(context, x):
            return x.clone()

        @staticmethod
        @torch.amp.custom_bwd(device_type=kind)
        def backward(context, grad):
            return (grad @ grad).float()

    guarded = torch.autocast(kind, enabled=False)(torch.matmul)
    lowered = torch.autocast(kind, torch.bfloat16)(torch.matmul)

    def step(x, outer):
        x = x.clone().requires_grad_()
        results = {"outside": x @ x, "decorated": lowered(x, x)}
        with torch.autocast(outer, torch.bfloat16):
            with torch.autocast(kind, enabled=False):
                results["guard"] = x @ x
                with torch.autocast(kind, torch.bfloat16):
                    results["within the guard"] = x @ x
            results |= {"after": x @ x, "guarded": guarded(x, x), "custom_fwd": InFloat32.apply(x @ x)}
            results["asked"] = x.to(torch.get_autocast_dtype(kind)) * torch.is_autocast_enabled(kind)
            passed = AsCalled.apply(x)
            recomputed = checkpoint(lambda x: guarded(x, x) * (x @ x), x, use_reentrant=False)
        results["custom_bwd"] = torch.autograd.grad(passed, x, x.detach())[0]
        results["recomputed"] = torch.autograd.grad(recomputed.sum(), x)[0]
        return {name: value.detach() for name, value in results.items()}

    return step


def regions(_):
    device, stock = ddpx.init(), torch.is_autocast_enabled
    # float32 holds 257 and the products exactly, and bfloat16 makes it 256.
    x = torch.tensor([[257.0, 0], [0, 1]])
    expected = written_for("cpu")(x, "cpu")
    for kind in ("cuda", "cpu"):
        assert_close(ddpx.compile(written_for(kind), strict=True)(x.to(device), "xla"), expected, 0)
        assert_close(torch_xla.compile(written_for(kind))(x.to(device), "xla"), expected, 0)
        product = ddpx.compile(lambda x: x @ x, replay=True)
        for dtype in [torch.bfloat16] * 5 + [torch.float16, torch.float32]:
            with torch.autocast(kind, dtype, enabled=dtype != torch.float32):
                assert product(x.to(device)).dtype == dtype
    assert torch.is_autocast_enabled is stock


def test_regions_and_custom_functions_for_cuda_or_cpu_apply_to_the_device():
    run_ranks(regions, 1)
