import numpy as np
import pytest
import torch

from engine.kernels.adapters import NOTHING, AdapterMatrices, count_groups, group_rows
from engine.kernels.experts import RouterSpec
from engine.kernels.reference.layers import sort_pairs

# Of three slots. 68 is more than a GPU's program takes at once.
RANKS = [[68, 0], [4, 8], [12, 68]]
WIDTHS, DEPTH = [83, 270], 531


def random_matrices(backend, experts):
    def weights(*shape):
        values = torch.randn(shape) / shape[-2 if len(shape) == 4 else -1] ** 0.5
        return values.to(backend.device, backend.dtype).to(backend.kernels.adapter_dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    a, b = weights(3, experts, 2, 68, DEPTH), weights(3, experts, 68, sum(WIDTHS))
    bounds = integers([0, WIDTHS[0], sum(WIDTHS)])
    return AdapterMatrices(a, b, integers(RANKS), bounds, max(WIDTHS))


def groups_of(backend, slots):
    size = backend.kernels.adapter_group_rows
    groups = group_rows(np.array(slots), size, count_groups(len(slots), size, len(RANKS)))
    return torch.from_numpy(groups).to(backend.device)


def added(matrices, x, slot, expert):
    if slot == NOTHING:
        return x.new_zeros(sum(WIDTHS), dtype=torch.float64)
    a, b = matrices.a[slot, expert].double(), matrices.b[slot, expert].double().split(WIDTHS, 1)
    ranks = enumerate(RANKS[slot])
    return torch.cat([a[part, :rank] @ x.double() @ b[part][:rank] for part, rank in ranks])


def test_each_row_gets_its_own_adapter(backend):
    slots = [2, NOTHING, 0, *[1] * 17, 0, NOTHING]
    matrices, x = random_matrices(backend, 1), backend.random(len(slots), DEPTH)
    output = backend.random(len(slots), sum(WIDTHS))
    rows = zip(x, slots, strict=True)
    expected = output.double() + torch.stack([added(matrices, *row, 0) for row in rows])
    backend.kernels.add_adapters(output, x, matrices, groups_of(backend, slots))
    backend.assert_close(output, expected)


def test_each_pair_gets_its_rows_adapter_for_its_expert(backend):
    slots, choices = [1, NOTHING, 1], torch.tensor([[2, 0], [1, 2], [0, 1]], dtype=torch.int32)
    choices = choices.to(backend.device)
    routing = sort_pairs(choices, choices.float(), RouterSpec(num_experts=3, top_k=2))
    matrices, x = random_matrices(backend, 3), backend.random(3, 2, DEPTH)
    output = backend.random(3, 2, sum(WIDTHS))
    owners = (slots[row] for row in routing.sources.flatten())
    pairs = zip(x.flatten(0, 1), owners, routing.experts.flatten(), strict=True)
    expected = output.double() + torch.stack([added(matrices, *one) for one in pairs]).view_as(
        output
    )
    backend.kernels.add_adapters(output, x, matrices, groups_of(backend, slots), routing)
    backend.assert_close(output, expected)


def test_each_head_gets_its_rows_adapter_for_that_head(backend):
    slots, matrices = [1, NOTHING, 1, 0], random_matrices(backend, 3)
    x, output = backend.random(4, 3, DEPTH), backend.random(4, 3, sum(WIDTHS))
    each = [added(matrices, x[row, at], slots[row], at) for row in range(4) for at in range(3)]
    expected = output.double() + torch.stack(each).view_as(output)
    backend.kernels.add_adapters(output, x, matrices, groups_of(backend, slots))
    backend.assert_close(output, expected)


def test_on_a_cpu_a_rows_result_does_not_depend_on_its_neighbours(cpu_backend):
    kernels = cpu_backend.kernels
    matrices, x = random_matrices(cpu_backend, 1), cpu_backend.random(7, DEPTH)
    crowd, alone = torch.zeros(7, sum(WIDTHS)), torch.zeros(1, sum(WIDTHS))
    kernels.add_adapters(crowd, x, matrices, groups_of(cpu_backend, [2, 0, 2, 2, 1, 2, 2]))
    kernels.add_adapters(alone, x[3:4], matrices, groups_of(cpu_backend, [2]))
    assert torch.equal(crowd[3], alone[0])


@pytest.mark.parametrize("size", [4, 16])
def test_groups_hold_every_row_once_within_their_bound(size):
    rng = np.random.default_rng(0)
    for rows in rng.integers(1, 70, 200):
        slots = rng.integers(NOTHING, 5, rows)
        groups = group_rows(slots, size, count_groups(rows, size, 5))
        found = sorted((row, slot) for slot, *members in groups for row in members if row >= 0)
        assert found == [(row, slot) for row, slot in enumerate(slots) if slot != NOTHING]
