"""Control flow, memory spaces and exchanges between lanes, in PTX that is written for the purpose."""

import numpy
import pytest

from . import GpuFault, Kernel, UnsupportedPtx
from .snippets import TILE_BYTES, evaluate, ptx_of

LANES = numpy.arange(32, dtype=numpy.int32)
THREADS = numpy.arange(64, dtype=numpy.int32)
VALUES = numpy.random.default_rng(0).integers(-(2**31), 2**31, 32, dtype=numpy.int32)
# Leaves in %r7 the address of the item of `tile` whose index is in %r6.
ITEM = "mov.u32 %r7, tile; mad.lo.s32 %r7, %r6, {}, %r7;".format
both_orders = pytest.mark.parametrize("backwards", [False, True], ids=["forwards", "backwards"])


def run(body, operand=LANES, **options):
    return evaluate(body, numpy.int32, operand, **options)


@pytest.mark.parametrize(
    ("mode", "operands", "sources"),
    [
        ("idx", "5, 31", numpy.full(32, 5)),
        ("idx", "5, 0x181f", LANES // 8 * 8 + 5),
        ("bfly", "6, 31", LANES ^ 6),
        ("up", "3, 0", numpy.where(LANES < 3, LANES, LANES - 3)),
        ("down", "3, 31", numpy.where(LANES > 28, LANES, LANES + 3)),
    ],
)
def test_shuffles(mode, operands, sources):
    body = f"shfl.sync.{mode}.b32 %a, %a, {operands}, -1; mov.b32 %d, %a;"
    assert run(body, VALUES).tolist() == VALUES[sources].tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("add.s32", VALUES.sum(dtype=numpy.int32)),
        ("min.s32", VALUES.min()),
        ("max.u32", VALUES[VALUES < 0].max()),
        ("xor.b32", numpy.bitwise_xor.reduce(VALUES)),
    ],
)
def test_reductions_across_a_warp(name, expected):
    assert run(f"redux.sync.{name} %d, %a, -1;", VALUES).tolist() == [expected] * 32


def test_parts_of_a_warp_reduce_side_by_side():
    body = "and.b32 %r0, %thread, 24; shl.b32 %r0, 255, %r0; redux.sync.max.s32 %d, %a, %r0;"
    assert run(body, VALUES).tolist() == VALUES.reshape(4, 8).max(1).repeat(8).tolist()


@pytest.mark.parametrize("transposes", ["", ".trans"])
def test_matrices_move_between_rows_in_memory_and_pairs_in_lanes(transposes):
    matrix = VALUES.view(numpy.int16).reshape(8, 8)
    expected = (matrix.T if transposes else matrix).ravel().view(numpy.int32).tolist()
    pair, row = f"mov.u32 %r6, %thread; {ITEM(4)}", f"and.b32 %r6, %thread, 7; {ITEM(16)}"
    shape = f"sync.aligned.m8n8.x1{transposes}.shared.b16"
    assert (
        run(f"{pair} st.shared.b32 [%r7], %a; {row} ldmatrix.{shape} {{%d}}, [%r7];", VALUES).tolist()
        == expected
    )
    assert (
        run(f"{row} stmatrix.{shape} [%r7], {{%a}}; {pair} ld.shared.b32 %d, [%r7];", VALUES).tolist()
        == expected
    )


def test_lanes_leave_a_loop_apart_and_meet_at_a_shuffle():
    body = """
        mov.b32 %r0, 0;
        again: add.s32 %r0, %r0, %a; sub.s32 %a, %a, 1; setp.gt.s32 %p0, %a, 0; @%p0 bra again;
        shfl.sync.bfly.b32 %d, %r0, 31, 31, -1;
    """
    assert run(body).tolist() == LANES.cumsum()[::-1].tolist()


def test_a_call_with_local_memory_and_a_table():
    outside = """
        .global .align 4 .b32 primes[4] = {2, 3, 5, 7};
        .func (.param .b32 result) prime(.param .b32 index) {
            .local .align 16 .b8 copy[16];
            .reg .b32 %v<5>; .reg .b64 %place;
            ld.global.b32 %v0, [primes]; ld.global.b32 %v1, [primes+4];
            ld.global.b32 %v2, [primes+8]; ld.global.b32 %v3, [primes+12];
            st.local.v4.b32 [copy], {%v0, %v1, %v2, %v3};
            mov.u64 %place, copy; cvta.local.u64 %place, %place;
            ld.param.b32 %v4, [index]; mad.wide.u32 %place, %v4, 4, %place;
            ld.b32 %v4, [%place]; st.param.b32 [result], %v4;
            ret;
        }
    """
    body = """
        mov.b32 %d, -1; setp.ge.s32 %p0, %a, 4; @%p0 bra done;
        { .param .b32 given; .param .b32 taken;
          st.param.b32 [given], %a; call (taken), prime, (given); ld.param.b32 %d, [taken]; }
        done:
    """
    assert run(body, outside=outside).tolist() == [2, 3, 5, 7] + [-1] * 28


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_loads_extend_as_their_type_says(dtype):
    type = f"{'u' if dtype[0] == 'u' else 's'}{numpy.iinfo(dtype).bits}"
    body = f"mov.u32 %r6, %thread; {ITEM(2)} st.shared.{type} [%r7], %a; ld.shared.{type} %d, [%r7];"
    assert run(body, VALUES).tolist() == VALUES.astype(dtype).tolist()


@pytest.mark.parametrize("body", ["", "ld.shared.b32 %d, [tile];", ".local .b32 x; ld.local.b32 %d, [x];"])
def test_what_was_never_written_is_nan(body):
    assert numpy.isnan(evaluate(body, numpy.float32, LANES)).all()


def swap(barrier):
    return f"""
        mov.u32 %r6, %thread; {ITEM(4)} st.shared.b32 [%r7], %a;
        {barrier}
        xor.b32 %r6, %thread, 32; {ITEM(4)} ld.shared.b32 %d, [%r7];
    """


@both_orders
def test_warps_swap_through_shared_memory_only_across_a_barrier(backwards):
    assert run(swap("bar.sync 0;"), THREADS, backwards=backwards).tolist() == (THREADS ^ 32).tolist()
    with pytest.raises(GpuFault, match="race between warps"):
        run(swap(""), THREADS, backwards=backwards)


@both_orders
def test_warps_may_store_one_value_but_not_two(backwards):
    body = "st.shared.b32 [tile], %a; ld.shared.b32 %d, [tile];"
    assert run(body, THREADS * 0 + 9, backwards=backwards).tolist() == [9] * 64
    with pytest.raises(GpuFault, match="race between warps"):
        run(body, THREADS // 32, backwards=backwards)


@both_orders
def test_a_race_is_exact_to_the_byte(backwards):
    body = f"shr.u32 %r6, %thread, 5; {ITEM(1)} st.shared.u8 [%r7], %a;"
    own_byte = run(f"{body} ld.shared.u8 %d, [%r7];", THREADS // 32, backwards=backwards)
    assert own_byte.tolist() == (THREADS // 32).tolist()
    with pytest.raises(GpuFault, match="race between warps"):
        run(f"{body} ld.shared.u16 %d, [tile];", THREADS // 32, backwards=backwards)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (f"ld.shared.b32 %d, [tile+{TILE_BYTES}];", "shared memory out of bounds"),
        ("ld.shared.b32 %d, [tile+2];", "misaligned access"),
        (".local .b32 x; ld.local.b32 %d, [x+4];", "local memory out of bounds"),
        ("setp.lt.s32 %p0, %a, 5; @%p0 bar.sync 0;", "diverged warp"),
        ("redux.sync.add.s32 %d, %a, 255;", "diverged warp"),
        ("setp.eq.s32 %p0, %a, 5; @%p0 trap;", "trap"),
    ],
)
def test_faults_that_triton_is_unlikely_to_emit(body, kind):
    with pytest.raises(GpuFault) as caught:
        run(body)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("atom.global.add.u32 %r0, [%rd0], 1;", "Unknown instruction, at `atom.global.add.u32"),
        ("add.sat.s32 %r0, %r0, 1;", "Unknown modifier .sat"),
        ("ld.acquire.gpu.global.b32 %r0, [%rd0];", "Unknown modifier .acquire"),
        ("mov.u32 %r0, %clock;", "Unknown register %clock"),
        ("add.f32 %r0, %r0, 1.5;", "Cannot parse the number 1.5"),
        ("max.f32 %r0, %r1, %r2, %r3;", "Only the form with 3 operands"),
        ("bar.sync 1;", "Only barrier 0"),
        ("shfl.sync.idx.b32 %r0, %r0, 0, 31, 255;", "whole warp"),
        ("bra nowhere;", "Unknown label nowhere"),
        ("call vprintf;", "does not define vprintf"),
    ],
)
def test_unknown_ptx_is_refused_before_it_runs(body, message):
    with pytest.raises(UnsupportedPtx, match=message):
        Kernel(ptx_of(body))
