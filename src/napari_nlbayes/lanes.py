"""Sixteen numbers that a kernel treats as one, and the CPU as a vector.

The compiler does not vectorise the work on one small matrix, but sixteen can go side by side.
`by_lane` shows a kernel an array's last axis as its elements. These take + − * / < > == & |, also
with plain numbers, and `where` stands in for a branch.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numpy.typing import NDArray

from napari_nlbayes.jit import kernel

LANES = 16
# These exist in compiled code alone.
Lanes: TypeAlias = Any
LaneArray: TypeAlias = Any

_CACHE_LINE = 64
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic


class _Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"lanes({element})")

    def can_convert_from(self, _: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number | _Vector) else None

    def unify(self, _: Any, other: Any) -> "_Vector | None":
        return _widest(self, other)


def _widest(*kinds: Any) -> _Vector | None:
    vectors = [kind for kind in kinds if isinstance(kind, _Vector)]
    if not vectors or not all(isinstance(kind, types.Number | _Vector) for kind in kinds):
        return None
    return max(vectors, key=lambda kind: getattr(kind.element, "bitwidth", 1))


@extending.register_model(_Vector)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, LANES))


def _cast(context: Any, builder: Any, old: Any, new: _Vector, value: Any) -> Any:
    vector = context.get_value_type(new)
    if isinstance(old, _Vector):
        is_wider = new.element.bitwidth > old.element.bitwidth
        return (builder.fpext if is_wider else builder.fptrunc)(value, vector)
    value, spread = context.cast(builder, value, old, new.element), vector(ir.Undefined)
    for lane in range(LANES):
        spread = builder.insert_element(spread, value, cgutils.int32_t(lane))
    return spread


def _define(operation: Any, build: Callable[..., Any], gives_mask: bool = False) -> None:
    def result(first: Any, second: Any) -> _Vector | None:
        common = _widest(first, second)
        return _Vector(types.boolean) if common and gives_mask else common

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs, common = zip(values, signature.args, strict=True), _widest(*signature.args)
        return build(builder, *(context.cast(builder, *pair, common) for pair in pairs))

    extending.type_callable(operation)(lambda _: result)
    for kinds in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        extending.lower_builtin(operation, *kinds)(lower)


def _compared(sign: str, builder: Any, first: Any, second: Any) -> Any:
    return builder.fcmp_ordered(sign, first, second)


_BUILDERS = {"and": ir.IRBuilder.and_, "or": ir.IRBuilder.or_}
extending.lower_cast(types.Number, _Vector)(_cast)
extending.lower_cast(_Vector, _Vector)(_cast)
for _name, _code in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _BUILDERS[_name] = partial(getattr(ir.IRBuilder, _code), flags=["contract"])
for _name, _build in _BUILDERS.items():
    for _form in (f"__{_name}__", f"__i{_name}__"):
        _define(getattr(operator, _form), _build)
for _operation, _sign in (operator.lt, "<"), (operator.gt, ">"), (operator.eq, "=="):
    _define(_operation, partial(_compared, _sign), gives_mask=True)


@_intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    common = _widest(chosen, other)
    return common and (
        common(mask, common, common),
        lambda context, builder, signature, values: builder.select(*values),
    )


@_intrinsic
def zero_like(_: Any, kind: _Vector) -> Any:
    return kind(kind), lambda context, builder, signature, values: values[0].type(None)


@_intrinsic
def sqrt(_: Any, kind: _Vector) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, vector = f"llvm.sqrt.v{LANES}f{kind.element.bitwidth}", values[0].type
        root = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector]), name
        )
        return builder.call(root, values)

    return kind(kind), lower


@_intrinsic
def by_lane(_: Any, array: Any) -> Any:
    """View a C-ordered array of floats, whose last axis must have `LANES` entries."""
    view = types.Array(_Vector(array.dtype), array.ndim - 1, "C", aligned=False)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        old = context.make_array(array)(context, builder, values[0])
        new = context.make_array(view)(context, builder)
        *shape, _ = cgutils.unpack_tuple(builder, old.shape)
        *strides, _ = cgutils.unpack_tuple(builder, old.strides)
        data = builder.bitcast(old.data, new.data.type)
        context.populate_array(
            new, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=old.meminfo
        )
        context.nrt.incref(builder, array, values[0])
        return new._getvalue()

    return (view(array), lower) if array.layout == "C" else None


@kernel
def zero_lanes(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return an array with a further axis of lanes, none of which straddles two cache lines."""
    size = LANES
    for length in shape:
        size *= length
    spare = np.zeros(size + LANES, dtype)
    start = (_CACHE_LINE - np.intp(spare.ctypes.data) % _CACHE_LINE) // spare.itemsize
    return spare[start : start + size].reshape((*shape, LANES))
