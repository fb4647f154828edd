import pytest
import torch

from thunder_cpu import private
from thunder_cpu.runtime.pool import MIN_BYTES, PROBES, Pool

COUNT = MIN_BYTES // 4

address_of = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)  # PyTorch 2.10 has only the second


def take(pool):
    return pool.empty((COUNT,), (1,), torch.float32, COUNT)


def test_memory_that_was_dropped_is_used_again():
    pool = Pool(4 * MIN_BYTES)
    assert len({take(pool).data_ptr() for _ in range(3)}) == 1
    assert pool.size == MIN_BYTES


def saved_for_backward(tensor):
    return (torch.ones(COUNT, requires_grad=True) * tensor).sum()


HOLDERS = {
    "itself": lambda tensor: tensor,
    "view": lambda tensor: tensor[3:5],
    "detached": torch.Tensor.detach,
    "numpy": torch.Tensor.numpy,
    "dlpack": torch.utils.dlpack.to_dlpack,
    "storage": torch.Tensor.untyped_storage,
    "autograd": saved_for_backward,
    "lazy clone": torch._lazy_clone,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_anything_holds_is_not(holder):
    pool = Pool(4 * MIN_BYTES)
    first = take(pool)
    address, held = first.data_ptr(), HOLDERS[holder](first)
    del first
    assert address_of(take(pool)) != address
    del held


@pytest.mark.parametrize("change", [torch.Tensor.share_memory_, lambda tensor: tensor.untyped_storage().resize_(0)])
def test_a_storage_that_was_changed_is_given_up(change):
    pool = Pool(4 * MIN_BYTES)
    change(take(pool))
    tensor = take(pool)
    assert (tensor.is_shared(), tensor.untyped_storage().nbytes(), pool.size) == (False, MIN_BYTES, MIN_BYTES)


def test_it_keeps_no_more_than_its_capacity():
    pool = Pool(3 * MIN_BYTES)
    tensors = [take(pool).fill_(number) for number in range(6)]
    assert pool.size <= pool.capacity
    assert [tensor[-1].item() for tensor in tensors] == list(range(6))


def test_a_tensor_belongs_to_the_mode_of_its_own_call():
    pool = Pool(4 * MIN_BYTES)
    with torch.inference_mode():
        assert take(pool).is_inference()
    tensor = take(pool)
    assert (tensor.is_inference(), tensor._version, tensor._base) == (False, 0, None)


def test_sizes_that_never_return_do_not_pile_up():
    pool = Pool(1000 * MIN_BYTES)
    for count in range(COUNT, COUNT + 100):
        pool.empty((count,), (1,), torch.float32, count)
    assert pool.size < 11 * MIN_BYTES


def test_many_sizes_that_do_return_are_all_kept():
    pool, counts = Pool(1000 * MIN_BYTES), range(COUNT, COUNT + 30)
    *_, third, fourth = ([pool.empty((n,), (1,), torch.float32, n).data_ptr() for n in counts] for _ in range(4))
    assert third == fourth and pool.size == 4 * sum(counts)


def test_it_keeps_little_more_than_was_ever_in_use_at_once(monkeypatch):
    monkeypatch.setattr("thunder_cpu.runtime.pool.SPARE_BYTES", 2 * MIN_BYTES)
    pool = Pool(1000 * MIN_BYTES)
    for count in (4 * COUNT, 4 * COUNT + 1, 4 * COUNT + 2) * 2:
        pool.empty((count,), (1,), torch.float32, count)
    assert pool.size < 7 * MIN_BYTES


@pytest.mark.parametrize("capacity", [100, 1000])
def test_a_request_looks_at_few_blocks_however_many_are_in_use(capacity, monkeypatch):
    looks, references = [], private.storage_references
    monkeypatch.setattr(private, "storage_references", lambda storage: looks.append(1) or references(storage))
    pool = Pool(capacity * MIN_BYTES)
    for _ in range(2):
        held = [take(pool) for _ in range(400)]
        assert len({tensor.data_ptr() for tensor in held}) == 400
        del held
    assert len(looks) < 800 * 4 * PROBES
    assert pool.size == min(capacity, 400) * MIN_BYTES
