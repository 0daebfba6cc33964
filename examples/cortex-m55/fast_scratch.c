/* Gives ExecuTorch's delegate the NPU's cache. Define FAST_SCRATCH_BYTES from the report. */
#include <stddef.h>

#if FAST_SCRATCH_BYTES
static unsigned char memory[(FAST_SCRATCH_BYTES + 31) / 32 * 32]
    __attribute__((aligned(32), section(".bss.ethosu_fast_scratch")));
unsigned char *ethosu_fast_scratch = memory;
#else
unsigned char *ethosu_fast_scratch = NULL;
#endif
size_t ethosu_fast_scratch_size = FAST_SCRATCH_BYTES;
