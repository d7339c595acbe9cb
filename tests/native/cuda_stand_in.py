"""CUDA graphs, imitated on a CPU. It shows faults of aliasing and staleness, and proves no speed.

A capture changes nothing and refuses reads. A replay runs the same operators and numbers on the same
addresses, whatever lies there by then. What a capture allocates comes from a pool that reuses freed blocks.
"""

import contextlib

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ddpx.backends.native.backend import NativeBackend
from ddpx.backends.native.capture import operators
from ddpx.backends.native.capture.cuda_graphs import Driver, unowned

aten = torch.ops.aten


def tensors(nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def memory_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class _Capture(TorchDispatchMode):
    def __init__(self, driver):
        super().__init__()
        self.driver, self.kernels = driver, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, facts = kwargs or {}, operators.describe(func)
        has_a_mask = "index_put" in func.name() and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        if has_a_mask or (facts.may_read and operators.needs_values(func, args, kwargs)):
            raise RuntimeError("called a synchronizing CUDA operation")
        given = {each.untyped_storage().data_ptr() for each in tensors((args, kwargs))}
        written = tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in facts.writes])
        if facts.changes_layout:
            return func(*args, **kwargs)
        before = [(each, each.clone()) for each in map(memory_of, written)]
        with torch.random.fork_rng([]):
            result = func(*args, **kwargs)
        for memory, values in before:
            memory.copy_(values)
        moved = {}

        def into_the_pool(tensor):
            if tensor.untyped_storage().data_ptr() in given and tensor.numel():
                return tensor
            return moved.setdefault(id(tensor), (tensor, self.driver.allocate(tensor)))[1]

        pooled = tree_map_only(torch.Tensor, into_the_pool, result)
        if (written or moved) and not func.name().startswith("aten::empty"):
            pairs = zip(tensors(result), tensors(pooled), strict=True)
            targets = [unowned(new) if id(old) in moved else None for old, new in pairs]
            operands = tree_map_only(torch.Tensor, unowned, (args, kwargs))
            self.kernels.append((func, *operands, targets, torch.is_grad_enabled()))
        return pooled

    def replay(self):
        self.driver.replays += 1
        for func, args, kwargs, targets, has_grad_mode in self.kernels:
            with torch.set_grad_enabled(has_grad_mode):
                results = tensors(func(*args, **kwargs))
            for target, result in zip(targets, results, strict=True):
                if target is not None:
                    memory_of(target).copy_(memory_of(result))


class StandIn(Driver):
    def __init__(self):
        self.captures = self.replays = 0
        self.room = True
        self.new_pool()

    def new_pool(self):
        self.blocks = []

    def allocate(self, like):
        size = like.untyped_storage().nbytes()
        block = next((each for each in self.blocks if len(each[0]) == size and each[1].expired()), None)
        if block is None:
            self.blocks.append(block := [torch.empty(size, dtype=torch.uint8), None])
        # Only the capture's own run for shapes sees these values, and indexes in it must be valid.
        block[0].copy_(memory_of(like)) if like.is_floating_point() else block[0].zero_()
        storage = torch._C._construct_storage_from_data_pointer(block[0].data_ptr(), like.device, size)
        block[1] = StorageWeakRef(storage)
        return torch.empty(0, dtype=like.dtype).set_(
            storage, like.storage_offset(), like.shape, like.stride()
        )

    def capturing(self):
        return contextlib.nullcontext()

    def capture(self, launch):
        self.captures += 1
        with _Capture(self) as capture:
            launch()
        capture.blocks = self.blocks  # A pool lives for as long as any of its graphs.
        return capture.replay

    def has_room(self):
        return self.room


def install():
    """From now on, the native back end runs its replays through a stand-in, which is returned."""
    driver, start = StandIn(), NativeBackend.start

    def start_with_graphs(backend, job):
        transport = start(backend, job)
        backend.use_graphs(driver)
        assert backend.runtime.pool is not None
        return transport

    NativeBackend.start = start_with_graphs
    return driver
