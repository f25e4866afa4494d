"""A tuple of arrays behind one address, which is all that a C callback can be given."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _uncounted(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """The value with no owner for its arrays, so that threads share it without counting references."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo, array.parent = map(cgutils.get_null_value, (array.meminfo.type, array.parent.type))
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        items = zip(kind, cgutils.unpack_tuple(builder, value))
        return context.make_tuple(builder, kind, [_uncounted(context, builder, *item) for item in items])
    return value


@intrinsic
def store(typing_context: Any, address: Any, kind: Any) -> Any:
    """Write a value at an address. The caller keeps its arrays alive."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = _uncounted(context, builder, kind, arguments[1])
        builder.store(value, builder.inttoptr(arguments[0], value.type.as_pointer()))
        return context.get_dummy_value()

    return types.void(address, kind), emit


@intrinsic
def load(typing_context: Any, pointer: Any, kind: Any) -> Any:
    """What `store` wrote, given its Numba type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.bitcast(arguments[0], context.get_value_type(kind.instance_type).as_pointer()))

    return kind.instance_type(pointer, kind), emit
