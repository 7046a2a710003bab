"""Stencils, one large image and long sequences, under `chunked(f, "auto")`."""

import functools
from collections.abc import Iterator

import jax

from benchmarks import no_axis, programs
from benchmarks.measuring import MIB
from benchmarks.no_axis import Case, measure

TITLE = "Through neighbouring rows"
COLUMNS = no_axis.COLUMNS


def cases() -> Iterator[Case]:
    partial = functools.partial
    compiled = partial(Case, is_timed=False)
    yield Case("`stencil`", programs.stencil, 128 * MIB, False, has_products=False)
    yield compiled("`u_net`", programs.u_net, 1536 * MIB)
    yield compiled("in less", programs.u_net, 512 * MIB)
    yield Case("512 × 512", partial(programs.u_net, n=512, rows=128), 128 * MIB)
    yield compiled("`decoder`", programs.decoder, 1536 * MIB)
    yield compiled("ten times the tokens", partial(programs.decoder, tokens=163_840), 15_360 * MIB)
    yield Case(
        "4,096 tokens, 4 layers", partial(programs.decoder, tokens=4096, layers=4), 384 * MIB
    )
    yield Case("2,048 tokens", partial(programs.decoder, tokens=2048), 236 * MIB)
    unrolled = partial(programs.decoder, layers=4, scan=False)
    yield compiled("unrolled: 8 × 8,192 tokens", partial(unrolled, batch=8, tokens=8192), 928 * MIB)
    yield Case("2 × 2,048 tokens", partial(unrolled, batch=2, tokens=2048), 400 * MIB)


def run() -> Iterator[str]:
    for case in cases():
        yield measure(case)
        jax.clear_caches()
