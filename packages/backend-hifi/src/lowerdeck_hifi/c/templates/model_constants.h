/* Constant tensors. Large ones are strings of their bytes, which compile far faster. */

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants are little-endian."
#endif

/* Define this with a section too, to choose the memory that the constants go to. */
#ifndef LOWERDECK_CONSTANT
#define LOWERDECK_CONSTANT __attribute__((aligned(@alignment@)))
#endif
@constants@
