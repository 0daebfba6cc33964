/* The parameters and the loop that all of Lowerdeck's own kernels of two operands share.
 *
 * An operand's step is 1, or 0 to repeat one element. The steps are constants at every call, so a
 * compiler specializes the loop for them. The result may overwrite an operand of step 1. */

#define LD_PAIR_PARAMETERS(type) \
    const type *left, int left_step, const type *right, int right_step, int count

/* The body of a kernel of two operands. `result` is an expression in a and b. */
#define LD_FOR_PAIRS(type, result) \
    for (int i = 0; i < count; i++) { \
        const type a = left[i * left_step], b = right[i * right_step]; \
        out[i] = result; \
    } \
    return 0
