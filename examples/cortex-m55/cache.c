/* Replaces the driver's two cache hooks, which by default do nothing. */
#include <stddef.h>
#include <stdint.h>

#define LINE_BYTES 32u
/* Writing an address to this register cleans and invalidates the line that holds it. */
#define DCCIMVAC (*(volatile uint32_t *)0xE000EF70)

static void clean_and_invalidate(const uint64_t *bases, const size_t *sizes, int count)
{
    __asm__ volatile("dsb" ::: "memory");
    for (int i = 0; i < count; i++) {
        const uint32_t start = (uint32_t)bases[i], end = start + sizes[i];
        for (uint32_t at = start - start % LINE_BYTES; at < end; at += LINE_BYTES) DCCIMVAC = at;
    }
    __asm__ volatile("dsb\n isb" ::: "memory");
}

/* Runs before the NPU starts, so that it reads what the CPU wrote. */
void ethosu_flush_dcache(const uint64_t *bases, const size_t *sizes, int count)
{
    clean_and_invalidate(bases, sizes, count);
}

/* Runs after the NPU stops, so that the CPU reads what it wrote. */
void ethosu_invalidate_dcache(const uint64_t *bases, const size_t *sizes, int count)
{
    clean_and_invalidate(bases, sizes, count);
}
