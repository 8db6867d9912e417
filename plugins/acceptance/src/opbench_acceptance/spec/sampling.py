"""What a spec says about its cases."""

import re

from attrs import evolve, frozen

from opbench_acceptance.fields import Field
from opbench_acceptance.spec.dtypes import read_dtypes
from opbench_acceptance.spec.signature import LEADING_DIMS, MOST_DIMS, Attrs, Signature, one_of

MOST_CASES = 5000

_CLASSES = ("floating_compute", "structural", "integer_compute")
_LARGEST_BUDGET = 2**31

Shape = tuple[int, ...]


@frozen(kw_only=True)
class ListedShape:
    """A shape that the spec asks for. With no `attrs`, it runs with every combination."""

    kind: str
    shape: Shape
    dtypes: tuple[str, ...]
    attrs: Attrs | None = None
    attr_index: int | None = None
    tags: tuple[str, ...] = ()


@frozen(kw_only=True)
class CaseSampling:
    """What a spec says about which cases to make."""

    generated: bool
    """False where the listed cases are all."""
    listed: tuple[ListedShape, ...]
    target: int
    budget: int
    special_values: bool
    value_profiles: tuple[str, ...]
    empty: bool
    empty_axis: int | None
    broadcast: bool
    axis_lengths: tuple[tuple[str, int], ...]


def read_sampling(root: Field, signature: Signature) -> CaseSampling:
    """Reads the keys of a spec that choose its cases."""
    block = root["precision"]
    listed = [_listed(item, signature) for item in block["cases"].items()]
    supplied = block["case_source"].choice(("generated", "taskdoc"), "generated") == "taskdoc"
    if supplied and not listed:
        wanted = 'the task\'s own cases, as in [{"shape": [8, 128], "attrs": {}}], since case_source is taskdoc'
        block["cases"].expected(f"{wanted}. A taskdoc_caseset.json is not read")
    if parity := block["case_profile"].choice(("legacy", "torch_parity"), "legacy") == "torch_parity":
        listed += _parity(block, signature)
    axis = root["empty_axis"]
    return CaseSampling(
        generated=not (supplied or parity),
        listed=tuple(listed),
        target=block["case_target"].integer(50, least=1, most=MOST_CASES),
        budget=block["golden_cost_budget"].integer(2**26, least=1, most=_LARGEST_BUDGET),
        special_values=root["operator_class"].choice(_CLASSES, _CLASSES[0]) == _CLASSES[0],
        value_profiles=tuple(item.choice(("nan", "tie")) for item in block["value_profiles"].items()),
        empty=root["allow_empty_tensor"].switch(True),
        empty_axis=axis.integer(least=-MOST_DIMS, most=MOST_DIMS - 1) if axis else None,
        broadcast=root["allow_broadcast"].switch(True),
        axis_lengths=tuple(
            (one_of(axis_lengths["attr"], signature.defaults, "an attribute"), length.integer(least=1))
            for axis_lengths in root["attr_axis_lengths"].items()
            for length in axis_lengths["lengths"].items()
        ),
    )


def dim_names(signature: Signature) -> list[str]:
    """The named dimensions, in the order in which a case's shape gives their sizes."""
    dims = (dim for param in signature.inputs for dim in param.dims or ())
    return list(dict.fromkeys(dim for dim in dims if isinstance(dim, str) and dim != LEADING_DIMS))


def ranks(signature: Signature) -> list[int]:
    """The ranks that a case's shape may have."""
    every = set(range(1, MOST_DIMS + 1))
    if signature.inputs[0].dims is None:
        given = [set(param.ranks) for param in signature.inputs if param.ranks]
        return sorted(every.intersection(*given) or {rank for rank in given[0] if rank >= max(map(min, given))})
    count = len(dim_names(signature))
    open_ended = next((param for param in signature.inputs if LEADING_DIMS in (param.dims or ())), None)
    if open_ended is None:
        return [count]
    named = len(open_ended.dims or ()) - 1
    return [count + rank - named for rank in sorted(open_ended.ranks or every) if rank >= named] or [count]


def _listed(given: Field, signature: Signature) -> ListedShape:
    shape, dtypes = given["shape"].shape(), read_dtypes(given["dtype"])
    if len(shape) not in ranks(signature):
        given["shape"].expected(f"a list of {' or '.join(map(str, ranks(signature)))} sizes")
    if not set(dtypes) <= set(signature.dtypes):
        given["dtype"].expected(f"among the inputs' dtypes ({', '.join(signature.dtypes)})")
    attrs = signature.read_attrs(given["attrs"]) if given["attrs"] else None
    return ListedShape(kind="listed", shape=shape, dtypes=dtypes or signature.dtypes, attrs=attrs, tags=("任务书用例",))


def _parity(block: Field, signature: Signature) -> list[ListedShape]:
    matrix = block["torch_parity_matrix"]
    axes = [matrix[key].items() or matrix[key].expected("a list") for key in ("ranks", "shape_profiles")]
    profiles = matrix["attribute_profiles"].items() or [matrix["attribute_profiles"]]
    count = len(signature.dtypes) * len(axes[0]) * len(axes[1]) * len(profiles)
    if block["case_target"].integer(count) != count:
        block["case_target"].expected(f"{count}, the product of the dtypes and {matrix.path}")
    if count > MOST_CASES:
        matrix.refuse(f"gives {count:,} cases, and the limit is {MOST_CASES:,}")
    if odd := [rank for rank in axes[0] if rank.integer(least=1) not in ranks(signature)]:
        odd[0].expected("a rank that the inputs allow")
    return [
        _parity_case(signature, rank.integer(), size, index, profile)
        for rank in axes[0]
        for size in axes[1]
        for index, profile in enumerate(profiles)
    ]


def _parity_case(signature: Signature, rank: int, size: Field, index: int, profile: Field) -> ListedShape:
    """All dimensions are 1 but the first, or the one that an attribute names by its `axis_class`."""
    attrs = profile["attrs"]
    classes = {"first_axis": 0, "middle_axis": (rank - 1) // 2, "last_axis": rank - 1}
    by_class = [name for name, value in attrs.mapping().items() if isinstance(value, dict)]
    named = {name: classes[attrs[name]["axis_class"].choice(classes)] for name in by_class}
    shape = [1] * rank
    shape[next(iter(named.values()), 0)] = size["leading_dim"].integer(least=1)
    return ListedShape(
        kind=re.sub(r"[^a-z0-9]", "", size["name"].text().lower()) or "parity",
        shape=tuple(shape),
        dtypes=signature.dtypes,
        attrs=signature.read_attrs(evolve(attrs, value=attrs.mapping() | named)),
        attr_index=index,
        tags=("torch_parity", size["name"].text(), str(profile["name"].value or "")),
    )
