/* Puts a constant in a named section, for the linker script to place. The names need ELF. */
#ifndef LOWERDECK_CONSTANT_IN
#ifdef __ELF__
#define LOWERDECK_CONSTANT_IN(name) __attribute__((aligned(@alignment@), section(name)))
#else
#define LOWERDECK_CONSTANT_IN(name) LOWERDECK_CONSTANT
#endif
#endif
