import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpx.backends.native.eager import EagerBackend
from ddpx.parallel.buckets import pack, plan_buckets

TENSORS = st.lists(
    st.builds(
        lambda shape, dtype, is_trained: torch.randn(shape).to(dtype).requires_grad_(is_trained),
        st.lists(st.integers(0, 9), max_size=3),
        st.sampled_from([torch.float32, torch.bfloat16]),
        st.booleans(),
    ),
    max_size=30,
)


@settings(derandomize=True, deadline=None, database=None)
@given(TENSORS, st.integers(1, 3000))
def test_a_plan_holds_each_tensor_once_in_reverse_order_within_the_cap(tensors, cap):
    named = {str(index): tensor for index, tensor in enumerate(tensors)}
    by_kind = {}
    for bucket in plan_buckets(named.items(), cap / 2**20):
        members = [named[name] for name in bucket.names]
        (kind,) = {(tensor.dtype, tensor.requires_grad) for tensor in members}
        assert (bucket.dtype, bucket.bytes) == (kind[0], sum(tensor.nbytes for tensor in members))
        assert bucket.bytes <= cap or len(members) == 1
        if earlier := by_kind.setdefault(kind, []):
            assert earlier[-1].bytes + members[0].nbytes > cap, "the bucket before had room"
        earlier.append(bucket)
        assert all(
            map(
                torch.equal,
                EagerBackend("cpu").split(pack(members), [tensor.shape for tensor in members]),
                members,
            )
        )
    for kind in {(tensor.dtype, tensor.requires_grad) for tensor in tensors}:
        expected = [name for name, tensor in named.items() if (tensor.dtype, tensor.requires_grad) == kind]
        assert [name for bucket in by_kind[kind] for name in bucket.names] == expected[::-1]
