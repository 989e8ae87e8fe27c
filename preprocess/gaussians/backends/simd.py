"""SIMD intrinsics over a pixel's eight channels, since Numba does not vectorize a loop that short.

The operands are C-contiguous float32 arrays whose last dimension has `LANE_COUNT` elements, and row indices into
their flattened leading dimensions.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANE_COUNT = 8  # float32 values in one vector register
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANE_COUNT)
_FAST_MATH = ("fast",)  # allows reassociation


@intrinsic
def add_scaled_row(_: Any, target: Any, target_row: Any, scale: Any, source: Any, source_row: Any) -> Any:
    """Compute `target[target_row] += scale * source[source_row]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_pointer = _get_row_pointer(context, builder, signature.args[0], arguments[0], arguments[1])
        source_pointer = _get_row_pointer(context, builder, signature.args[3], arguments[3], arguments[4])
        scales = ir.Constant(_VECTOR_TYPE, None)
        for lane in range(LANE_COUNT):
            scales = builder.insert_element(scales, arguments[2], ir.IntType(32)(lane))
        products = builder.fmul(scales, builder.load(source_pointer, align=4), flags=_FAST_MATH)
        sums = builder.fadd(builder.load(target_pointer, align=4), products, flags=_FAST_MATH)
        builder.store(sums, target_pointer, align=4)

    return types.void(target, types.intp, types.float32, source, types.intp), generate_code


@intrinsic
def compute_row_dot(_: Any, left: Any, left_row: Any, right: Any, right_row: Any) -> Any:
    """Return the dot product of `left[left_row]` and `right[right_row]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left_pointer = _get_row_pointer(context, builder, signature.args[0], arguments[0], arguments[1])
        right_pointer = _get_row_pointer(context, builder, signature.args[2], arguments[2], arguments[3])
        products = builder.fmul(builder.load(left_pointer, align=4), builder.load(right_pointer, align=4))
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _VECTOR_TYPE])
        function_name = f"llvm.vector.reduce.fadd.v{LANE_COUNT}f32"
        reduce_sum = cgutils.get_or_insert_function(builder.module, function_type, function_name)
        return builder.call(reduce_sum, [ir.FloatType()(0), products], fastmath=_FAST_MATH)

    return types.float32(left, types.intp, right, types.intp), generate_code


def _get_row_pointer(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    if array_type.dtype != types.float32 or array_type.layout != "C":
        raise TypeError(f"SIMD operands must be C-contiguous float32 arrays, got {array_type}")
    data_pointer = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data_pointer, _VECTOR_TYPE.as_pointer()), [row])
