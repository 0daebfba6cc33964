/* How the stand-ins index operands of four axes that broadcast. */

/* Returns whether two operands broadcast to exactly `shape`. */
static int ld_shapes_broadcast(const int *shape, const int *a_shape, const int *b_shape)
{
    if (!ld_count(shape, 4) || !ld_count(a_shape, 4) || !ld_count(b_shape, 4)) return 0;
    for (int axis = 0; axis < 4; axis++) {
        const int a = a_shape[axis], b = b_shape[axis];
        if (shape[axis] != ld_larger(a, b) || (a != b && a != 1 && b != 1)) return 0;
    }
    return 1;
}

/* The checks of a kernel whose arguments are out, a and b, with shape, a_shape and b_shape. */
#define LD_REQUIRE_BROADCAST() \
    LD_REQUIRE(ld_shapes_broadcast(shape, a_shape, b_shape) && \
               LD_MAY_WRITE(out, ld_count(shape, 4), a, ld_count(a_shape, 4)) && \
               LD_MAY_WRITE(out, ld_count(shape, 4), b, ld_count(b_shape, 4)))

/* Returns the index in a tensor of shape `small` that broadcasts to `index` in one of `shape`. */
static int ld_broadcast_index(int index, const int *shape, const int *small, int rank)
{
    int result = 0, stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (small[axis] != 1) result += index % shape[axis] * stride;
        index /= shape[axis];
        stride *= small[axis];
    }
    return result;
}
