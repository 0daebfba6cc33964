/* Constant tensors. Large ones are strings of their bytes, which compile far faster than lists. */

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The constants are little-endian."
#endif

/* To choose the memory that holds the constants, define this with a section attribute as well. */
#ifndef LOWERDECK_CONSTANT
#define LOWERDECK_CONSTANT __attribute__((aligned(@alignment@)))
#endif
