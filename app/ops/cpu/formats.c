// Converts rows between float32 and the formats that activations are stored in.

#include "kernels.h"

void widen(float *to, const void *from, Format format, long at, long count) {
    const char *source = (const char *)from + at * value_size(format);
    if (format == FLOAT32) {
        if (count % LANES) store(to + count / LANES * LANES, splat(0));
        memcpy(to, source, count * 4);
        return;
    }
    for (long i = 0; i < count; i += LANES) {
        shorts bits = {0};
        if (i + LANES <= count) bits = load_shorts(source + 2 * i);
        else memcpy(&bits, source + 2 * i, 2 * (count - i));
        if (format == FLOAT16) store(to + i, from_float16(bits));
        else store(to + i, (floats)(__builtin_convertvector(bits, words) << 16));
    }
}

void narrow(void *to, Format format, long at, const float *from, long count) {
    char *target = (char *)to + at * value_size(format);
    if (format == FLOAT32) {
        memcpy(target, from, count * 4);
        return;
    }
    for (long i = 0; i < count; i += LANES) {
        floats values = load(from + i);
        shorts bits = format == FLOAT16
                          ? to_float16(values)
                          : __builtin_convertvector((words)round_to_bfloat16(values) >> 16, shorts);
        if (i + LANES <= count) memcpy(target + 2 * i, &bits, sizeof bits);
        else memcpy(target + 2 * i, &bits, 2 * (count - i));
    }
}
