"""The informed recipes that a study tries before it samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from autotune.native.settings import LOSSY, MARGIN, NATIVE
from autotune.space.precision import KEEP_FLOAT, QUANTIZE, Ranking
from autotune.space.safer import doubled
from autotune.space.sites import NEAR
from autotune.space.space import Space
from autotune.spec import Value
from autotune.targets.target import UNOPTIMIZED

Values = dict[str, Value]

_BY_SIZE = ("size", "memory")
_BY_PLACE = ("offload", "compile")
# The runtime folds scales into weights, which can take those out of the range of float16.
_UNFOLDED: Values = {"optimizer.Level1_RuleBasedTransformer": False}
# Whether this gains depends on the processor, so the first recipe goes without it.
_BLOCKED: Values = {"feed_forward_convs": True}
_NEARLY_FREE = 0.004
_ROTATION = "quantize.rotation"
SMALLEST: Values = {"quantize.operators": "all", "quantize.embeddings": True}
# Each safeguard of dynamic quantization costs time, and a robust model can do without.
_LEANER: tuple[Values, ...] = (
    {"quantize.per_row": False},
    {"quantize.per_row": False, _ROTATION: 16},
    {"quantize.outliers": 0},
    {"quantize.per_row": False, "quantize.outliers": 0},
)


def wants_size(objectives: Sequence[str]) -> bool:
    """Tell whether fewer bytes of weights count."""
    return any(name in _BY_SIZE for name in objectives)


def wants_time(objectives: Sequence[str]) -> bool:
    """Tell whether faster arithmetic counts."""
    return any(name not in _BY_SIZE + _BY_PLACE for name in objectives)


def exact_values(space: Space, *, native: bool = True) -> Values:
    """Return the hinted values that give up no accuracy, with `native` kernels if there are any.

    Those do better without the rewrites that work around the runtime's own kernels.
    """
    hinted = [k for k in space.free if k.first is not None and not k.lossy]
    if native and space.settled({k.name: True for k in hinted if k.name == NATIVE}).get(NATIVE):
        hinted = [k for k in hinted if NATIVE not in k.against]
    else:
        hinted = [k for k in hinted if k.transform != NATIVE]
    return {k.name: k.first for k in hinted if k.first is not None}


def initial_recipes(
    space: Space,
    seeds: Mapping[str, Value],
    objectives: Sequence[str] = ("latency",),
    *,
    baseline_wrong: bool,
    placing: bool = False,
) -> Iterator[Values]:
    """Yield knob values, the likeliest winner first. `seeds` are the calibrated ones.

    `placing` says that getting the model onto the target comes first.
    """
    if baseline_wrong:
        # A provider that rounds by default, as CUDA does to TF32, may only have to stop that.
        for repair in (Values({k.name: not k.default}) for k in space.free if k.repairs):
            yield from (repair, exact_values(space) | repair)
    if placing:
        yield from _placed(space)
    if baseline_wrong:
        # First something that is right, then the least that has to be switched off.
        yield from ({k.name: k.choices[-1]} for k in space.free if k.option == UNOPTIMIZED.key)
        yield from (Values({knob.name: False}) for knob in space.free if knob.optimizer)
    small = _small(space, "memory" in objectives) if wants_size(objectives) else iter(())
    fast = _fast(space, dict(seeds)) if wants_time(objectives) else iter(())
    for source in (small, fast) if objectives[0] in _BY_SIZE else (fast, small):
        yield from source


def _placed(space: Space) -> Iterator[Values]:
    """Fix the shapes; then add what keeps float16 in range, on the target and else beside it."""
    start, exact = weights_in_reach(space), exact_values(space)
    kept: Values = {k.name: True for k in space.free if k.keeps_on_cpu and k.type == "bool"}
    yield from (start, exact, start | space.adopted(_UNFOLDED), start | kept, exact | kept)
    yield from (values | space.form for values in (start, exact))


def _fast(space: Space, seeds: Values) -> Iterator[Values]:
    exact = exact_values(space)
    rankings = [ranking for ranking in space.rankings.values() if space.form or not ranking.by_size]
    if space.settled(exact).get(NATIVE):
        yield from (exact | values for values in _native(space))
        # What follows is for the runtime's own kernels.
        exact = exact_values(space, native=False)
    if not (seeds and space.quantization_promises):
        yield exact | seeds
    for ranking in rankings:
        mixtures = list(_mixtures(ranking))
        # A kernel's site stays in float. That breaks a chain of integer operators, and needs
        # ranges of its own, so with fixed ranges the kernels come second.
        fixed = str(ranking.knobs.get(QUANTIZE)).startswith("static")
        first, second = ({}, seeds) if fixed else (_beside_products(space, seeds), {})
        rotates = int(ranking.knobs.get(_ROTATION, 0)) > 16
        leaner = [each for each in _LEANER if rotates or _ROTATION not in each]
        yield from (first | values for values in mixtures[:1])
        yield exact | seeds
        yield from (first | values | each for values in mixtures[:1] for each in leaner)
        yield from filter(None, (doubled(space, first | values) for values in mixtures[:1]))
        yield from (second | values for values in mixtures[:2])
        yield from (first | values for values in mixtures[1:])
    yield exact | seeds | space.adopted(_BLOCKED)
    yield exact | seeds | _with_ties(space, seeds)
    yield exact
    yield seeds
    if space.form:
        yield exact | space.form
    for knob in space.free:
        if knob.lossy and knob.first is not None and not (knob.name == QUANTIZE and rankings):
            yield exact | seeds | {knob.name: knob.first}
            yield exact | {knob.name: knob.first}


def _with_ties(space: Space, seeds: Values) -> Values:
    """Give a kernel that won some layers those where it tied, which may save changes of layout."""
    won = {knob.kernel for knob in space.knobs if knob.kernel and seeds.get(knob.name) is True}
    own = [knob for knob in space.free if knob.kernel in won and NEAR in knob.choices]
    kernels = {knob.kernel for knob in own}
    sizes = (k for k in space.free if k.kernel in kernels and k.parameter == "min_size")
    return {knob.name: NEAR for knob in own} | {knob.name: knob.choices[0] for knob in sizes}


def _beside_products(space: Space, seeds: Values) -> Values:
    """Leave out the kernels for products, which would take those from quantization."""
    rivals = {
        kernel
        for kernel, sites in space.sites.items()
        if any(site.case.op_type in ("MatMul", "Gemm") for site in sites)
    }
    taken = {knob.name for knob in space.knobs if knob.kernel in rivals}
    return {name: value for name, value in seeds.items() if name not in taken}


def _native(space: Space) -> Iterator[Values]:
    """The usual margin and then the least one; with 8 bits first, where they are allowed."""
    least = {knob.name: knob.choices[0] for knob in space.free if knob.name == MARGIN}
    for lossy in (space.adopted({LOSSY: True}), {}):
        yield from (lossy, lossy | least)


def _small(space: Space, memory: bool) -> Iterator[Values]:
    """No kernel and no rewrite opens here: several of them store more weights than they found."""
    rankings = [ranking for ranking in space.rankings.values() if ranking.by_size]
    start = weights_in_reach(space) | space.adopted({QUANTIZE: "weight_only"} | SMALLEST)
    mixtures = [values for ranking in rankings for values in _mixtures(ranking)] or [start]
    # Weights that are expanded at load are small only on disk.
    packed: Values = {"quantize.accuracy_level": 1} if memory else {}
    first = mixtures[0] | packed
    yield first
    # A few small, fragile nodes in float can pay for longer blocks everywhere else.
    kept = max((max(r.seed, r.nearly_free(_NEARLY_FREE)) for r in rankings), default=0)
    yield from (first | {"quantize.block_size": size, KEEP_FLOAT: kept} for size in (128, 64))
    # Shorter blocks can cost less than a large node in float.
    yield first | {"quantize.block_size": 16, KEEP_FLOAT: 0}
    yield from (values | packed for values in mixtures)


def weights_in_reach(space: Space) -> Values:
    """Return the hints that the user consented to, which can turn inputs into weights."""
    return {k.name: k.first for k in space.free if k.consent and k.first and not k.lossy}


def _mixtures(ranking: Ranking) -> Iterator[Values]:
    """Start where the limit was just met, then safer: a build rounds a little differently."""
    rest = len(ranking.groups) - ranking.seed
    for more in dict.fromkeys((0, 1, 2, rest // 4, rest // 2)):
        if more < rest:
            yield ranking.knobs | {KEEP_FLOAT: ranking.seed + more}
