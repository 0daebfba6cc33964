/* Fast Fourier transforms of any length, and the spectrograms that are built on them.
 *
 * Floats are transformed in float. 16-bit integers are transformed in 32 bits, with 64-bit
 * products; their gains are chosen so that no input can overflow. `roots` holds the cosine and the
 * sine of -2 pi k / length for each k, which as integers have 30 fraction bits. */

#define LD_WORD_f32 float

#define LD_WORD_T int

typedef struct {
    LD_WORD_T re, im;
} ld_complex_T;

/* Converts a sum of products with roots back to a word. */
static inline float ld_fft_round_f32(float x)
{
    return x;
}

static inline int ld_fft_round_T(long long x)
{
    return (int)ld_rounded_shift(x, 30);
}

/* Converts a sample to a word. An integer gain has 16 fraction bits. */
static inline float ld_fft_load_f32(float x, float gain)
{
    return x * gain;
}

static inline int ld_fft_load_T(T x, int gain)
{
    return (int)ld_rounded_shift((long long)x * gain, 16);
}

static inline float ld_fft_store_f32(float x, const float *scaling)
{
    (void)scaling;
    return x;
}

/* Requantizes a result. `scaling` holds a shift, a multiplier and a second shift. */
static inline T ld_fft_store_T(long long x, const long long *scaling)
{
    x = ld_rounded_shift(x, (int)scaling[0]);
    x = x < -INT32_MAX ? -INT32_MAX : x > INT32_MAX ? INT32_MAX : x;
    x = ld_rounded_shift((long long)(int)x * (int)scaling[1], (int)scaling[2]);
    return (T)(x < T_MIN ? T_MIN : x > T_MAX ? T_MAX : x);
}

static inline ld_complex_T ld_complex_add_T(ld_complex_T a, ld_complex_T b)
{
    const ld_complex_T sum = {a.re + b.re, a.im + b.im};
    return sum;
}

static inline ld_complex_T ld_complex_sub_T(ld_complex_T a, ld_complex_T b)
{
    const ld_complex_T difference = {a.re - b.re, a.im - b.im};
    return difference;
}

static inline ld_complex_T ld_conjugate_T(ld_complex_T a)
{
    const ld_complex_T mirrored = {a.re, -a.im};
    return mirrored;
}

/* Multiplies by a root of unity. */
static inline ld_complex_T ld_rotate_T(ld_complex_T a, const LD_WORD_T *root)
{
    const ld_complex_T product = {ld_fft_round_T((ACCUM)a.re * root[0] - (ACCUM)a.im * root[1]),
                                  ld_fft_round_T((ACCUM)a.re * root[1] + (ACCUM)a.im * root[0])};
    return product;
}

/* Returns a * x + b * y, where x and y are cosines or sines. */
static inline ld_complex_T ld_blend_T(ld_complex_T a, LD_WORD_T x, ld_complex_T b, LD_WORD_T y)
{
    const ld_complex_T sum = {ld_fft_round_T((ACCUM)a.re * x + (ACCUM)b.re * y),
                              ld_fft_round_T((ACCUM)a.im * x + (ACCUM)b.im * y)};
    return sum;
}

/* Writes a + ib and a - ib. */
static inline void ld_fft_pair_T(ld_complex_T *plus, ld_complex_T *minus, ld_complex_T a,
                                 ld_complex_T b)
{
    const ld_complex_T ib = {-b.im, b.re};
    *plus = ld_complex_add_T(a, ib);
    *minus = ld_complex_sub_T(a, ib);
}

/* Each `ld_radix` function does `count` butterflies. Butterfly k reads in[k + q * count], rotates
 * it by roots[q * turn], and writes out[k + q * span], for each q below the radix. */
static void ld_radix2_T(ld_complex_T *restrict out, const ld_complex_T *restrict in, int count,
                        int span, const LD_WORD_T *restrict roots, int turn)
{
    for (int k = 0; k < count; k++) {
        const ld_complex_T b = turn ? ld_rotate_T(in[k + count], roots + turn) : in[k + count];
        out[k] = ld_complex_add_T(in[k], b);
        out[k + span] = ld_complex_sub_T(in[k], b);
    }
}

static void ld_radix4_T(ld_complex_T *restrict out, const ld_complex_T *restrict in, int count,
                        int span, const LD_WORD_T *restrict roots, int turn)
{
    for (int k = 0; k < count; k++, in++, out++) {
        ld_complex_T b = in[count], c = in[2 * count], d = in[3 * count];
        if (turn) {
            b = ld_rotate_T(b, roots + turn);
            c = ld_rotate_T(c, roots + 2 * turn);
            d = ld_rotate_T(d, roots + 3 * turn);
        }
        const ld_complex_T even = ld_complex_add_T(*in, c), odd = ld_complex_add_T(b, d);
        out[0] = ld_complex_add_T(even, odd);
        out[2 * span] = ld_complex_sub_T(even, odd);
        ld_fft_pair_T(out + span, out + 3 * span, ld_complex_sub_T(*in, c), ld_complex_sub_T(d, b));
    }
}

/* roots[unit] is the radix's own first root. */
static void ld_radix5_T(ld_complex_T *restrict out, const ld_complex_T *restrict in, int count,
                        int span, const LD_WORD_T *restrict roots, int turn, int unit)
{
    const LD_WORD_T *w1 = roots + unit, *w2 = roots + 2 * unit, *w4 = roots + 4 * unit;
    for (int k = 0; k < count; k++, in++, out++) {
        ld_complex_T b = in[count], c = in[2 * count], d = in[3 * count], e = in[4 * count];
        if (turn) {
            b = ld_rotate_T(b, roots + turn);
            c = ld_rotate_T(c, roots + 2 * turn);
            d = ld_rotate_T(d, roots + 3 * turn);
            e = ld_rotate_T(e, roots + 4 * turn);
        }
        const ld_complex_T sum1 = ld_complex_add_T(b, e), difference1 = ld_complex_sub_T(b, e);
        const ld_complex_T sum2 = ld_complex_add_T(c, d), difference2 = ld_complex_sub_T(c, d);
        out[0] = ld_complex_add_T(*in, ld_complex_add_T(sum1, sum2));
        ld_fft_pair_T(out + span, out + 4 * span,
                      ld_complex_add_T(*in, ld_blend_T(sum1, w1[0], sum2, w2[0])),
                      ld_blend_T(difference1, w1[1], difference2, w2[1]));
        ld_fft_pair_T(out + 2 * span, out + 3 * span,
                      ld_complex_add_T(*in, ld_blend_T(sum1, w2[0], sum2, w4[0])),
                      ld_blend_T(difference1, w2[1], difference2, w4[1]));
    }
}

/* Takes any odd radix, and overwrites `in`. Inputs q and radix - q meet the same cosines and
 * opposite sines, so their sum and their difference need a quarter of the products. */
static void ld_radix_odd_T(ld_complex_T *restrict out, ld_complex_T *restrict in, int count,
                           int span, const LD_WORD_T *restrict roots, int turn, int unit, int radix)
{
    for (int k = 0; k < count; k++, in++, out++) {
        out[0] = *in;
        for (int q = 1; 2 * q < radix; q++) {
            ld_complex_T a = in[q * count], b = in[(radix - q) * count];
            if (turn) {
                a = ld_rotate_T(a, roots + q * turn);
                b = ld_rotate_T(b, roots + (radix - q) * turn);
            }
            in[q * count] = ld_complex_add_T(a, b);
            in[(radix - q) * count] = ld_complex_sub_T(a, b);
            out[0] = ld_complex_add_T(out[0], in[q * count]);
        }
        for (int r = 1; 2 * r < radix; r++) {
            ACCUM sums[4] = {0};
            for (int q = 1, power = r; 2 * q < radix; q++) {
                const ld_complex_T sum = in[q * count], difference = in[(radix - q) * count];
                const LD_WORD_T *root = roots + power * unit;
                sums[0] += (ACCUM)sum.re * root[0];
                sums[1] += (ACCUM)sum.im * root[0];
                sums[2] += (ACCUM)difference.re * root[1];
                sums[3] += (ACCUM)difference.im * root[1];
                power += power + r < radix ? r : r - radix;
            }
            const ld_complex_T even = {ld_fft_round_T(sums[0]), ld_fft_round_T(sums[1])};
            const ld_complex_T odd = {ld_fft_round_T(sums[2]), ld_fft_round_T(sums[3])};
            ld_fft_pair_T(out + r * span, out + (radix - r) * span, ld_complex_add_T(*in, even),
                          odd);
        }
    }
}

/* Transforms `size` numbers by Stockham's algorithm, which needs no bit reversal. Each stage moves
 * them between `data` and `spare`, and the one that holds the result is returned. `radices`
 * multiply to `size`, and roots[step] is the first root for that size. */
static ld_complex_T *ld_fft_stages_T(ld_complex_T *data, ld_complex_T *spare, int size,
                                     const int *radices, const LD_WORD_T *roots, int step)
{
    for (int done = 1; done < size; done *= *radices++) {
        const int radix = *radices, span = size / radix, count = span / done, unit = span * step;
        for (int j = 0; j < done; j++) {
            ld_complex_T *out = spare + j * count, *in = data + j * count * radix;
            const int turn = j * count * step;
            if (radix == 4) ld_radix4_T(out, in, count, span, roots, turn);
            else if (radix == 2) ld_radix2_T(out, in, count, span, roots, turn);
            else if (radix == 5) ld_radix5_T(out, in, count, span, roots, turn, unit);
            else ld_radix_odd_T(out, in, count, span, roots, turn, unit, radix);
        }
        ld_complex_T *const result = spare;
        spare = data;
        data = result;
    }
    return data;
}

/* A real signal of even length is transformed as `half` complex numbers, each a pair of samples.
 * This converts bins 1 to half - 1 of that transform to twice those of the signal. Given the
 * conjugates of the signal's bins, it converts back. */
static void ld_fft_untangle_T(ld_complex_T *z, int half, const LD_WORD_T *roots)
{
    for (int k = 1; 2 * k <= half; k++) {
        const ld_complex_T mirror = ld_conjugate_T(z[half - k]);
        const ld_complex_T odd = ld_rotate_T(ld_complex_sub_T(z[k], mirror), roots + 2 * k);
        ld_complex_T plus, minus;
        ld_fft_pair_T(&plus, &minus, ld_complex_add_T(z[k], mirror), odd);
        z[half - k] = ld_conjugate_T(plus);
        z[k] = minus;
    }
}

/* Returns one bin of a real signal's spectrum, of which `z` holds the first half. */
static inline ld_complex_T ld_fft_bin_T(const ld_complex_T *z, int bin, int length)
{
    return 2 * bin <= length ? z[bin] : ld_conjugate_T(z[length - bin]);
}

/* How signals are cut into frames. Frame f has `taps` samples from start + f * hop on, and then
 * zeros up to `length`. Beyond its ends a signal is zero, or if `reflects`, its own mirror
 * image. */
typedef struct {
    int signals, samples, frames, start, hop, taps, length, reflects;
} ld_framing;

static inline ld_framing ld_framing_of(const int *x)
{
    const ld_framing framing = {x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]};
    return framing;
}

/* Returns the first half of the spectrum of the frame that starts at signal[first], in `scratch`.
 * For an even length, it is doubled. */
static const ld_complex_T *ld_frame_spectrum_T(const T *signal, int first, ld_framing framing,
                                               const LD_WORD_T *window, const int *radices,
                                               const LD_WORD_T *roots, void *scratch)
{
    const int samples = framing.samples, taps = framing.taps, length = framing.length;
    const int is_odd = length & 1, size = is_odd ? length : length / 2;
    ld_complex_T *z = (ld_complex_T *)scratch;
    LD_WORD_T *words = (LD_WORD_T *)scratch;
    if (!is_odd && first >= 0 && first + taps <= samples) {
        for (int t = 0; t < taps; t++) words[t] = ld_fft_load_T(signal[first + t], window[t]);
        for (int t = taps; t < length; t++) words[t] = 0;
    } else {
        memset(z, 0, (size_t)size * sizeof *z);
        for (int t = 0; t < taps; t++) {
            const int at = first + t;
            const int held = at < 0 ? -at : at < samples ? at : 2 * samples - 2 - at;
            if (held != at && !framing.reflects) continue;
            words[t << is_odd] = ld_fft_load_T(signal[held], window[t]);
        }
    }
    z = ld_fft_stages_T(z, z + size + 1, size, radices, roots, is_odd ? 2 : 4);
    if (!is_odd) {
        ld_fft_untangle_T(z, size, roots);
        z[size].re = 2 * (z[0].re - z[0].im);
        z[0].re = 2 * (z[0].re + z[0].im);
        z[size].im = 0;
    }
    z[0].im = 0;
    return z;
}

/* Writes the real parts of the first `bins` of every frame, and then their imaginary parts. */
static int ld_stft_T(T *out, const T *in, const int *fields, const LD_WORD_T *window, int bins,
                     const int *radices, const LD_WORD_T *roots, const ACCUM *scaling,
                     void *scratch)
{
    const ld_framing framing = ld_framing_of(fields);
    T *imag = out + framing.signals * framing.frames * bins;
    for (int signal = 0; signal < framing.signals; signal++, in += framing.samples) {
        for (int frame = 0; frame < framing.frames; frame++) {
            const int first = framing.start + frame * framing.hop;
            const ld_complex_T *z =
                ld_frame_spectrum_T(in, first, framing, window, radices, roots, scratch);
            for (int bin = 0; bin < bins; bin++) {
                const ld_complex_T x = ld_fft_bin_T(z, bin, framing.length);
                *out++ = ld_fft_store_T(x.re, scaling);
                *imag++ = ld_fft_store_T(x.im, scaling);
            }
        }
    }
    return 0;
}

static inline float ld_bin_power_f32(ld_complex_f32 x)
{
    return x.re * x.re + x.im * x.im;
}

/* Drops 14 bits, which leaves room for the 16 of a band's weights. */
static inline long long ld_bin_power_T(ld_complex_T x)
{
    return ld_rounded_shift((long long)x.re * x.re + (long long)x.im * x.im, 14);
}

static inline float ld_bin_magnitude_f32(ld_complex_f32 x)
{
    return sqrtf(ld_bin_power_f32(x));
}

/* Returns about 1.647 times the magnitude. Ten CORDIC steps rotate x onto the real axis. */
static inline long long ld_bin_magnitude_T(ld_complex_T x)
{
    int along = x.re < 0 ? -x.re : x.re, across = x.im;
    for (int step = 0; step < 10; step++) {
        const int distance = across < 0 ? -across : across;
        across = distance - (along >> step);
        along += distance >> step;
    }
    return along;
}

/* Returns factor * ln(max(x, floor) + offset). `scaling` holds the floor, the offset and the
 * factor. */
static inline float ld_fft_store_log_f32(float x, const float *scaling)
{
    return scaling[2] * logf((x < scaling[0] ? scaling[0] : x) + scaling[1]);
}

/* After its three numbers for `ld_fft_store`, `scaling` holds the floor, the offset, a number to
 * add to the base-2 logarithm, which has 16 fraction bits, and the result for a level of zero. */
static T ld_fft_store_log_T(long long x, const long long *scaling)
{
    x = (x < scaling[3] ? scaling[3] : x) + scaling[4];
    if (x <= 0) return (T)scaling[6];
    int logarithm = 62;
    for (int shift = 32; shift; shift >>= 1) {
        if (x >> (63 - shift)) continue;
        x <<= shift;
        logarithm -= shift;
    }
    /* Squaring a mantissa doubles its logarithm, whose next bit then shows in the exponent. */
    uint32_t mantissa = (uint32_t)(x >> 32);
    for (int bit = 0; bit < 16; bit++) {
        mantissa = (uint32_t)((uint64_t)mantissa * mantissa >> 30);
        logarithm = 2 * logarithm + (int)(mantissa >> 31);
        mantissa >>= mantissa >> 31;
    }
    return ld_fft_store_T(logarithm + scaling[5], scaling);
}

/* Writes `bands` levels for every frame: its bins' powers, or if `takes_root`, their magnitudes.
 *
 * With `spans`, a band is a weighted sum: its span is its first bin and its number of bins, and its
 * weights follow those of the band before. Without, each bin is a band with the weight weights[0].
 * The levels of the first `bins` bins are kept in the scratch, after the transform's own part. */
static int ld_spectrogram_T(T *out, const T *in, const int *fields, const LD_WORD_T *window,
                            int bins, const int *radices, const LD_WORD_T *roots,
                            const ACCUM *scaling, void *scratch, int levels_offset, int takes_root,
                            int takes_log, int bands, const LD_WORD_T *weights, const int *spans)
{
    const ld_framing framing = ld_framing_of(fields);
    ACCUM *levels = (ACCUM *)scratch + levels_offset;
    for (int signal = 0; signal < framing.signals; signal++, in += framing.samples) {
        for (int frame = 0; frame < framing.frames; frame++) {
            const int first = framing.start + frame * framing.hop;
            const ld_complex_T *z =
                ld_frame_spectrum_T(in, first, framing, window, radices, roots, scratch);
            for (int bin = 0; bin < bins; bin++) {
                const ld_complex_T x = ld_fft_bin_T(z, bin, framing.length);
                levels[bin] = takes_root ? ld_bin_magnitude_T(x) : ld_bin_power_T(x);
            }
            const LD_WORD_T *weight = weights;
            for (int band = 0; band < bands; band++) {
                ACCUM sum = spans ? 0 : levels[band] * *weight;
                for (int i = 0; spans && i < spans[2 * band + 1]; i++) {
                    sum += levels[spans[2 * band] + i] * *weight++;
                }
                *out++ = takes_log ? ld_fft_store_log_T(sum, scaling)
                                   : ld_fft_store_T(sum, scaling);
            }
        }
    }
    return 0;
}

/* Sums each row's bins into bands, whose weights and spans are as for `ld_spectrogram`. */
static int ld_band_sums_f32(float *out, const float *in, int rows, int bins, int bands,
                            const float *weights, const int *spans)
{
    for (int row = 0; row < rows; row++, in += bins) {
        const float *weight = weights;
        for (int band = 0; band < bands; band++) {
            float sum = 0;
            const float *first = in + spans[2 * band];
            for (int i = 0; i < spans[2 * band + 1]; i++) sum += first[i] * *weight++;
            *out++ = sum;
        }
    }
    return 0;
}

/* Transforms complex rows, and writes all real parts and then all imaginary parts. Swapping the two
 * parts before and after a transform inverts it. */
static int ld_fft_T(T *out, const T *real, const T *imag, int rows, int length, LD_WORD_T gain,
                    int inverse, const int *radices, const LD_WORD_T *roots, const ACCUM *scaling,
                    void *scratch)
{
    const T *in_re = inverse ? imag : real, *in_im = inverse ? real : imag;
    T *out_re = out + (inverse ? rows * length : 0), *out_im = out + (inverse ? 0 : rows * length);
    for (int row = 0; row < rows; row++) {
        ld_complex_T *z = (ld_complex_T *)scratch;
        for (int t = 0; t < length; t++) {
            z[t].re = ld_fft_load_T(*in_re++, gain);
            z[t].im = ld_fft_load_T(*in_im++, gain);
        }
        z = ld_fft_stages_T(z, z + length + 1, length, radices, roots, 2);
        for (int k = 0; k < length; k++) {
            *out_re++ = ld_fft_store_T(z[k].re, scaling);
            *out_im++ = ld_fft_store_T(z[k].im, scaling);
        }
    }
    return 0;
}

/* Turns rows of length / 2 + 1 bins into real signals, by transforming their conjugates. */
static int ld_irfft_T(T *out, const T *real, const T *imag, int rows, int length, LD_WORD_T gain,
                      const int *radices, const LD_WORD_T *roots, const ACCUM *scaling,
                      void *scratch)
{
    const int is_odd = length & 1, half = length / 2, size = is_odd ? length : half;
    for (int row = 0; row < rows; row++, real += half + 1, imag += half + 1) {
        ld_complex_T *z = (ld_complex_T *)scratch;
        for (int k = 0; k <= half; k++) {
            z[k].re = ld_fft_load_T(real[k], gain);
            z[k].im = k ? -ld_fft_load_T(imag[k], gain) : 0;
        }
        if (is_odd) {
            for (int k = 1; k <= half; k++) z[length - k] = ld_conjugate_T(z[k]);
        } else {
            ld_fft_untangle_T(z, half, roots);
            z[0].im = z[half].re - z[0].re;
            z[0].re += z[half].re;
        }
        z = ld_fft_stages_T(z, z + size + 1, size, radices, roots, is_odd ? 2 : 4);
        for (int t = 0; t < size; t++) {
            *out++ = ld_fft_store_T(z[t].re, scaling);
            if (!is_odd) *out++ = ld_fft_store_T(-z[t].im, scaling);
        }
    }
    return 0;
}
