/* What a C program needs to run under qemu-xtensa with Debian's lx106 compiler: an entry point,
 * output, and the arithmetic that its libgcc leaves to the ESP8266's ROM. */
#include <stdint.h>

int main(void);

static int system_call(int number, int first, const void *second, int third)
{
    register int a2 __asm__("a2") = number, a6 __asm__("a6") = first, a4 __asm__("a4") = third;
    register const void *a3 __asm__("a3") = second;
    __asm__ volatile("syscall" : "+r"(a2) : "r"(a6), "r"(a3), "r"(a4) : "memory");
    return a2;
}

int write_bytes(const void *data, int count)
{
    return system_call(13, 1, data, count);
}

void _start(void)
{
    system_call(118, main(), 0, 0);
}

uint64_t __umulsidi3(uint32_t a, uint32_t b)
{
    const uint32_t a0 = a & 0xFFFF, a1 = a >> 16, b0 = b & 0xFFFF, b1 = b >> 16;
    return ((uint64_t)(a1 * b1) << 32) + (((uint64_t)(a1 * b0) + a0 * b1) << 16) + a0 * b0;
}

uint64_t __muldi3(uint64_t a, uint64_t b)
{
    const uint32_t cross = (uint32_t)(a >> 32) * (uint32_t)b + (uint32_t)a * (uint32_t)(b >> 32);
    return __umulsidi3((uint32_t)a, (uint32_t)b) + ((uint64_t)cross << 32);
}

uint64_t __udivdi3(uint64_t a, uint64_t b)
{
    uint64_t quotient = 0, bit = 1;
    while (b < a && !(b >> 63)) b <<= 1, bit <<= 1;
    for (; bit; b >>= 1, bit >>= 1) {
        if (a >= b) a -= b, quotient |= bit;
    }
    return quotient;
}

static uint64_t magnitude(int64_t x)
{
    return x < 0 ? 0 - (uint64_t)x : (uint64_t)x;
}

int64_t __divdi3(int64_t a, int64_t b)
{
    const uint64_t quotient = __udivdi3(magnitude(a), magnitude(b));
    return (int64_t)((a < 0) != (b < 0) ? 0 - quotient : quotient);
}

uint32_t __udivsi3(uint32_t a, uint32_t b)
{
    return (uint32_t)__udivdi3(a, b);
}

uint32_t __umodsi3(uint32_t a, uint32_t b)
{
    return a - __udivsi3(a, b) * b;
}

int32_t __divsi3(int32_t a, int32_t b)
{
    return (int32_t)__divdi3(a, b);
}

/* Floats are passed as their bits. A finite one is mantissa * 2^exponent. */
#define SIGN 0x80000000u
#define INFINITE 0x7F800000u
#define NOT_A_NUMBER 0x7FC00000u

static int exponent_of(uint32_t x)
{
    return (x & INFINITE ? (int)(x >> 23 & 0xFF) : 1) - 150;
}

static uint32_t mantissa_of(uint32_t x)
{
    return (x & 0x7FFFFF) | (x & INFINITE ? 0x800000 : 0);
}

/* A right shift that remembers in the last bit whether it lost any. */
static uint64_t sticky_shift(uint64_t x, int count)
{
    return count > 63 ? x != 0 : x >> count | (x >> count << count != x);
}

/* The nearest float, with ties to even. */
static uint32_t rounded(uint32_t sign, uint64_t mantissa, int exponent)
{
    if (!mantissa) return sign;
    while (!(mantissa >> 63)) mantissa <<= 1, exponent--;
    const int biased = exponent + 63 + 127, excess = biased < 1 ? 1 - biased : 0;
    if (biased > 254) return sign | INFINITE;
    const uint32_t kept = (uint32_t)sticky_shift(mantissa, 38 + excess);
    const uint32_t goes_up = (kept & 3) == 3 || (kept & 7) == 6;
    return sign | (((uint32_t)(biased + excess - 1) << 23) + (kept >> 2) + goes_up);
}

uint32_t __addsf3(uint32_t a, uint32_t b)
{
    if ((a & ~SIGN) < (b & ~SIGN)) return __addsf3(b, a);
    if ((a & INFINITE) == INFINITE) return (a ^ b) == SIGN ? NOT_A_NUMBER : a;
    const uint64_t large = (uint64_t)mantissa_of(a) << 32;
    const uint64_t small =
        sticky_shift((uint64_t)mantissa_of(b) << 32, exponent_of(a) - exponent_of(b));
    const uint64_t sum = (a ^ b) & SIGN ? large - small : large + small;
    return rounded(sum ? a & SIGN : a & b & SIGN, sum, exponent_of(a) - 32);
}

uint32_t __subsf3(uint32_t a, uint32_t b)
{
    return __addsf3(a, b ^ SIGN);
}

uint32_t __mulsf3(uint32_t a, uint32_t b)
{
    const uint32_t sign = (a ^ b) & SIGN;
    if ((a & ~SIGN) < (b & ~SIGN)) return __mulsf3(b, a);
    if ((a & INFINITE) == INFINITE) return b & ~SIGN ? sign | (a & ~SIGN) : NOT_A_NUMBER;
    const uint64_t product = __umulsidi3(mantissa_of(a), mantissa_of(b));
    return rounded(sign, product, exponent_of(a) + exponent_of(b));
}

uint32_t __floatdisf(int64_t x)
{
    return rounded(x < 0 ? SIGN : 0, magnitude(x), 0);
}

uint32_t __floatsisf(int32_t x)
{
    return __floatdisf(x);
}

uint32_t __floatunsisf(uint32_t x)
{
    return __floatdisf(x);
}

uint32_t __truncdfsf2(uint64_t x)
{
    const uint32_t sign = (uint32_t)(x >> 32) & SIGN, biased = (uint32_t)(x >> 52) & 0x7FF;
    const uint64_t fraction = x << 12 >> 12;
    if (biased == 0x7FF) return fraction ? NOT_A_NUMBER : sign | INFINITE;
    return biased ? rounded(sign, fraction | 1ull << 52, (int)biased - 1075) : sign;
}
