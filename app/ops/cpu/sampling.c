// Gumbel-max draws, a row to a task. Filters find their thresholds by bisection, with no sort.

#include "kernels.h"

enum { NO_TOKEN = -1, LOWEST_LOGPROB = -9999 };

typedef struct {
    uint32_t key_low, key_high, position;
    int32_t top_k;
    float temperature, top_p, min_p, typical_p;
} Draw;

typedef struct {
    const void *logits;
    const Draw *draws;
    int32_t *tokens;
    long size, stride;
    Format format;
} Job;

// Integers in the order of the floats that they stand for.
static int32_t rank_of(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits < 0 ? INT32_MIN - bits : bits;
}

static float value_of(int32_t rank) {
    int32_t bits = rank < 0 ? INT32_MIN - rank : rank;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Of the tokens with at least this merit. Without weights, it counts them.
static float mass_from(float threshold, const float *merits, const float *weights, long size) {
    floats sums[4] = {0};
    for (long at = 0; at < size; at += 4 * LANES) {
        UNROLLED
        for (int part = 0; part < 4; part++) {
            long i = at + part * LANES;
            floats weight = weights ? load(weights + i) : splat(1);
            sums[part] += choose(load(merits + i) >= threshold, weight, splat(0));
        }
    }
    return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// The highest merit, at most 0, from which the tokens have this much mass.
static float threshold_for(float mass, const float *merits, const float *weights, long size) {
    int64_t low = rank_of(-INFINITY), high = 0;
    while (low < high) {
        int64_t middle = low + (high - low + 1) / 2;
        float found = mass_from(value_of(middle), merits, weights, size);
        if (found >= mass && found > 0) low = middle;
        else high = middle - 1;
    }
    return value_of(low);
}

// A dropped token weighs -0, which tells it from one whose weight is merely too small.
static void drop_below(float threshold, const float *merits, float *weights, long size) {
    for (long i = 0; i < size; i += LANES)
        store(weights + i, choose(load(merits + i) >= threshold, load(weights + i), -splat(0)));
}

static void keep_nucleus(float share, const float *merits, float *weights, long size) {
    float mass = share * mass_from(-INFINITY, merits, weights, size);
    drop_below(threshold_for(mass, merits, weights, size), merits, weights, size);
}

// Leaves each token's merit in `scores`.
static void keep_typical(float share, float *scores, float *weights, long size) {
    floats sums = {0};
    for (long i = 0; i < size; i += LANES)
        sums += choose(load(weights + i) > 0, load(weights + i) * load(scores + i), splat(0));
    float mean = sum_of(sums) / mass_from(-INFINITY, scores, weights, size);
    for (long i = 0; i < size; i += LANES) store(scores + i, -magnitude(load(scores + i) - mean));
    keep_nucleus(share, scores, weights, size);
}

// A 32-bit mixer, with the multipliers of MurmurHash3's finalizer.
INLINE words scramble(words x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// The best score plus Gumbel noise is the best weight / -log(1 - u). That is at most weight / u,
// which rules out nearly every token without a logarithm.
static int race(const Draw *draw, const float *weights, long size) {
    const words position = draw->position + (words){0};
    const words first = scramble(scramble(position) ^ draw->key_low);
    const words second = scramble(scramble(~position) ^ draw->key_high);
    double best = 0;
    int winner = NO_TOKEN;
    for (long i = 0; i < size; i += LANES) {
        words noise = scramble(scramble((words)counting_from(i) + first) ^ second);
        ints hopeful =
            load(weights + i) > to_floats((ints)(noise >> 8)) * (float)(best * 0x.fffp-24);
        if (!any_of(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!hopeful[lane]) continue;
            double result = weights[i + lane] / -log1p(-(noise[lane] + 0.5) * 0x1p-32);
            if (result > best) best = result, winner = i + lane;
        }
    }
    return winner;
}

// The highest logit, which is not finite if no token can be drawn.
static float peak_of(const float *scores, long size) {
    floats peaks = splat(-INFINITY);
    ints broken = {0};
    for (long i = 0; i < size; i += LANES) {
        peaks = larger(peaks, load(scores + i));
        broken |= load(scores + i) != load(scores + i);
    }
    return any_of(broken) ? NAN : largest_of(peaks);
}

static void weigh(const Draw *draw, float peak, float *scores, float *weights, long size) {
    for (long i = 0; i < size; i += LANES) {
        floats below = load(scores + i) - peak;
        store(scores + i, choose(below > -INFINITY, below / draw->temperature, below));
        store(weights + i, exponential(load(scores + i)));
    }
    if (draw->top_k > 0)
        drop_below(threshold_for(draw->top_k, scores, NULL, size), scores, weights, size);
    if (draw->top_p < 1) keep_nucleus(draw->top_p, scores, weights, size);
    if (draw->min_p > 0) drop_below(logf(draw->min_p), scores, weights, size);
    if (draw->typical_p < 1) keep_typical(draw->typical_p, scores, weights, size);
}

static int pick(const Draw *draw, float *scores, float *weights, long size) {
    const float peak = peak_of(scores, size);
    if (!isfinite(peak)) return NO_TOKEN;
    if (draw->temperature == 0) {
        long token = 0;
        while (!any_of(load(scores + token) == peak)) token += LANES;
        while (scores[token] != peak) token++;
        return token;
    }
    weigh(draw, peak, scores, weights, size);
    return race(draw, weights, size);
}

// With as much room after it, for the weights.
static float *read_row(const Job *job, long row, long padded) {
    float *scores = scratch(FOR_TASK, 2 * padded);
    widen(scores, job->logits, job->format, row * job->stride, job->size);
    for (long i = job->size; i < padded; i++) scores[i] = -INFINITY;
    return scores;
}

static void sample_row(const void *argument, long row) {
    const Job *job = argument;
    const long padded = round_up(job->size, 4 * LANES);
    float *scores = read_row(job, row, padded);
    job->tokens[row] = pick(job->draws + row, scores, scores + padded, padded);
}

void sample(const void *logits, const Draw *draws, int32_t *tokens, int rows, int size, int stride,
            Format format) {
    Job job = {logits, draws, tokens, size, stride, format};
    run_tasks(sample_row, &job, rows, (long)rows * size);
}

static void truncate_row(const void *argument, long row) {
    const Job *job = argument;
    const Draw *draw = job->draws + row;
    const long padded = round_up(job->size, 4 * LANES);
    float *scores = read_row(job, row, padded), *weights = scores + padded;
    float *result = (float *)job->logits + row * job->stride;
    const float peak = peak_of(scores, padded);
    if (!isfinite(peak)) return;
    weigh(draw, peak, scores, weights, padded);
    for (long i = 0; i < job->size; i++) {
        const float score = (result[i] - peak) / draw->temperature;
        result[i] = !signbit(weights[i]) && score > LOWEST_LOGPROB ? score : LOWEST_LOGPROB;
    }
}

void truncate_scores(float *scores, const Draw *draws, int rows, int size) {
    Job job = {scores, draws, NULL, size, size, FLOAT32};
    run_tasks(truncate_row, &job, rows, (long)rows * size);
}
