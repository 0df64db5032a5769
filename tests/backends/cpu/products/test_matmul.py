import pytest
import torch

from opcost.backends.cpu.launch import JobLaunch
from opcost.backends.cpu.products import (
    PAIRS,
    BoundEpilogue,
    StridedOperand,
    WeightGroup,
    can_pair,
    matmul_job,
    pack_matmul_weight,
)
from opcost.backends.cpu.products.routine import compile_routine
from tests.backends.cpu.products.harness import (
    FORMULAS,
    Bound,
    Draw,
    assert_accurate,
    epilogue,
    matrix,
    run,
)

PLAIN = epilogue(FORMULAS["plain"], [], torch.float32)


def plain_job(a, weight, packed, out):
    group = WeightGroup(out.shape[2], [matrix(weight)], packed, BoundEpilogue(PLAIN, (), [out.stride()]))
    return matmul_job(*a.shape, matrix(a), [group])


@pytest.mark.parametrize("seed", range(14))
def test_random_products(machine, seed):
    draw = Draw(seed)
    batch, m = draw.choice((1, 1, 3)), draw.choice((1, 2, 4, 5, 7, 16, 23, 131, 300))
    k = draw.choice((1, 3, 17, 64, 101, 300, 777))
    a = draw.tensor((batch, m, k), draw.dtype(), (0, 1, 2))
    groups, operands, checks = [], [a], []
    for _ in range(draw.choice((1, 1, 3))):
        n, formula = draw.choice((1, 5, 16, 41, 64, 150, 555)), draw.choice(list(FORMULAS.values()))
        packed, order = draw.random() < 0.3, draw.choice(((0, 1, 2), (0, 2, 1)))
        shape = (1 if packed else draw.choice((1, batch)), k, n)
        weights = [
            draw.tensor(shape, draw.dtype(), order, k**-0.5).expand(batch, k, n)
            for _ in range(formula.accumulators)
        ]
        given = [draw.moved(pack_matmul_weight(w[0])) for w in weights] if packed else weights
        bound = Bound(draw, formula, (batch, m, n), 2, (0, 1, 2))
        groups.append(WeightGroup(n, list(map(matrix, given)), packed, bound.tail))
        operands += given + bound.tensors
        checks.append((bound, weights))
    outputs = [output for bound, _ in checks for output in bound.outputs]
    run(draw, matmul_job(batch, m, k, matrix(a), groups), operands, outputs)
    for bound, weights in checks:
        bound.check(lambda dtype, weights=weights: [a.to(dtype) @ w.to(dtype) for w in weights])


@pytest.mark.parametrize("m", [1, 3, 5, 8, 15, 16, 64])
@pytest.mark.parametrize("k", [384, 768, 4500])
@pytest.mark.parametrize("transposed", [False, True])
def test_long_sums_are_as_accurate_as_eager(m, k, transposed):
    draw, n = Draw(m), 1024
    a, weight = (torch.randn(shape, generator=draw.generator) for shape in ((1, m, k), (1, k, n)))
    weight = weight.mT.contiguous().mT if transposed else weight
    for given in (weight, pack_matmul_weight(weight[0])):
        out = torch.empty(1, m, n)
        run(draw, plain_job(a, given, given is not weight, out), [a, given, out], [out])
        assert_accurate(out[0], a[0] @ weight[0], a[0].double() @ weight[0].double())


def test_packing_keeps_the_bits():
    draw = Draw(0)
    a, weight = draw.tensor((1, 50, 700), order=(0, 1, 2)), draw.tensor((1, 700, 90), order=(0, 2, 1))
    packed, outs = pack_matmul_weight(weight[0]), [torch.empty(1, 50, 90) for _ in range(2)]
    for given, out in zip((weight, packed), outs, strict=True):
        run(draw, plain_job(a, given, given is packed, out), [a, given, out], [out])
    assert torch.equal(*outs)


def test_a_new_size_compiles_nothing():
    def plan(m, k, n):
        group = WeightGroup(
            n, [StridedOperand("float32", (0, 1, k))], False, BoundEpilogue(PLAIN, (), [(0, n, 1)])
        )
        matmul_job(1, m, k, StridedOperand("float32", (0, k, 1)), [group])

    plan(8, 8, 8)
    before = compile_routine.cache_info().misses
    for sizes in [(1, 8, 8), (3, 100, 7), (5000, 9000, 333)]:
        plan(*sizes)
    assert compile_routine.cache_info().misses == before


def test_offsets_beyond_32_bits():
    """Three matrices share one allocation, of which only their own few pages are ever touched."""
    far, draw = 2**31 + 64, Draw(0)
    memory = torch.empty(far + 4096, dtype=torch.bfloat16)
    a = memory.as_strided((2, 5, 9), (far, 9, 1)).copy_(draw.tensor((2, 5, 9)))
    weight = memory.as_strided((2, 9, 20), (far, 20, 1), 1024).copy_(draw.tensor((2, 9, 20)))
    out = memory.view(torch.float32).as_strided((2, 5, 20), (far // 2, 20, 1), 1024)
    JobLaunch(plain_job(a, weight, False, out), [])([a, weight], [out])
    assert_accurate(out, a.float() @ weight.float(), a.double() @ weight.double())


@pytest.mark.parametrize(("m", "k", "n"), [(1, 38, 70), (3, 4100, 17), (23, 2, 5), (131, 778, 150)])
@pytest.mark.parametrize("packed", [False, True])
def test_bfloat16_products_two_terms_at_a_time(m, k, n, packed):
    draw = Draw(m)
    a, weight = (draw.moved(draw.tensor(shape, torch.bfloat16)) for shape in ((1, m, k), (1, n, k)))
    if not can_pair(k, matrix(a)):
        pytest.skip("this CPU has no bfloat16 dot product")
    given, out = (
        draw.moved(pack_matmul_weight(weight[0].T, PAIRS)) if packed else weight.mT,
        torch.empty(1, m, n),
    )
    operand = StridedOperand(PAIRS, (0, 0, 0)) if packed else matrix(given)
    group = WeightGroup(n, [operand], packed, BoundEpilogue(PLAIN, (), [out.stride()]))
    job = matmul_job(1, m, k, matrix(a), [group])
    assert packed or k < 4 or not job.scratch_bytes  # Floats would need a widened copy.
    run(draw, job, [a, given, out], [out])
    torch.testing.assert_close(out.double(), a.double() @ weight.double().mT, rtol=0, atol=3e-6 * k**0.5)
