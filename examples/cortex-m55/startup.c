/* Starts a Cortex-M55 with the memories of board.ld, and calls main. There is no heap. */
#include <stdint.h>
#include <string.h>

/* The register that grants access to the FPU and to Helium, and its bits for full access. */
#define CPACR (*(volatile uint32_t *)0xE000ED88)
#define FULL_ACCESS (0xFu << 20)

extern char constants_start[], constants_end[], constants_image[];
extern char data_start[], data_end[], data_image[], bss_start[], bss_end[], stack_top[];

int main(void);

/* Runs on a fault. The firmware may define its own. */
__attribute__((weak)) void on_fault(void)
{
    for (;;) {}
}

static void load(char *start, const char *end, const char *image)
{
    if (start != image) memcpy(start, image, (size_t)(end - start));
}

/* This is a function of its own, since a compiler may use the FPU anywhere in one. */
__attribute__((noinline)) static void start_program(void)
{
    load(constants_start, constants_end, constants_image);
    load(data_start, data_end, data_image);
    memset(bss_start, 0, (size_t)(bss_end - bss_start));
    main();
}

void reset(void)
{
    CPACR |= FULL_ACCESS;
    __asm__ volatile("dsb\n isb" ::: "memory");
    start_program();
    for (;;) {}
}

/* The faults that are not enabled one by one all arrive as the hard fault. */
__attribute__((section(".vectors"), used)) static const struct {
    char *stack;
    void (*reset)(void), (*non_maskable_interrupt)(void), (*hard_fault)(void);
} vectors = {stack_top, reset, on_fault, on_fault};
