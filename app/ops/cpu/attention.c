// Paged attention. A row is one head of one token, and a tile's rows share a sequence and a KV
// head.
//
// Keys are cut into segments at fixed positions, each summed from scratch and merged in order. A
// key that a row cannot see adds exactly zero, so a row's bits ignore the tile that it is in.

#include "kernels.h"

enum {
    SEGMENT = 256,
    PAGES = SEGMENT / PAGE,
    MAX_PARTIALS = 16 << 20,
    BAND = 6,                         // rows that are in registers together
    WIDE = REGISTERS == 32 ? 4 : 2,   // and vectors for each
    SCORES = SEGMENT + WIDE * LANES,  // room for a row's scores, with a last step's overshoot
    DIMS = 16,  // of a score, summed from scratch: some models' scores are huge
};
static const float LOWEST = -1e30f;

typedef enum { NO_BIAS, ALIBI, FALCON, TABLE } Bias;
typedef struct {
    int32_t sequence, first, rows;
} Tile;

typedef struct {
    const Tile *tiles;
    const int32_t *positions, *last_keys, *key_counts, *block_tables;
    int32_t tile_count, max_rows, table_width, max_keys, query_heads, kv_heads, dim, causal;
    int32_t value_dim;
    int32_t latent;  // if so, the cache has only keys, whose first dims serve as the values
} Plan;

typedef struct {
    const Plan *plan;
    const void *queries, *cache;
    void *out;
    const float *biases, *sinks;
    const float *cache_scales;  // [key or value][KV head], if the cache is FP8
    Bias bias;
    long reach, window;
    float scale, soft_cap;
    Format format;
    long stride;      // of a row's partial result: its weighted values, then its peak and mass
    float *partials;  // [task][segment][row], if segments run side by side
    long segments;
} Job;

typedef struct {
    int head, position, first_key, last_key;
    long index;  // among all rows of the step
} Row;
typedef struct {
    const float *keys[PAGES], *values[PAGES];
    long start;
} Segment;

static Row row_of(const Job *job, const Tile *tile, long kv_head, long index) {
    const Plan *plan = job->plan;
    int group = plan->query_heads / plan->kv_heads, token = (tile->first + index) / group;
    Row row = {kv_head * group + (tile->first + index) % group, plan->positions[token], 0, 0, 0};
    row.first_key = job->window ? most(row.position - job->window + 1, 0) : 0;
    row.last_key = plan->causal ? plan->last_keys[token] : plan->key_counts[tile->sequence] - 1;
    row.index = (long)token * plan->query_heads + row.head;
    return row;
}

// sums[row][v] += factors[row][i] * (the vector at columns[v] + i * step), for each i in turn.
INLINE void accumulate(int rows, floats sums[BAND][WIDE], const float *factors, long row_stride,
                       const float *columns[WIDE], long step, long count, long ahead) {
    for (long i = 0; i < count; i++) {
        floats vectors[WIDE];
        UNROLLED
        for (int v = 0; v < WIDE; v++) {
            vectors[v] = load(columns[v] + i * step);
            if (ahead) prefetch(columns[v] + i * step + ahead, 0);
        }
        UNROLLED
        for (int row = 0; row < rows; row++) {
            floats factor = splat(factors[row * row_stride + i]);
            UNROLLED
            for (int v = 0; v < WIDE; v++)
                sums[row][v] = multiply_add(vectors[v], factor, sums[row][v]);
        }
    }
}

INLINE void clear(int rows, floats sums[BAND][WIDE]) {
    UNROLLED
    for (int row = 0; row < rows; row++) {
        UNROLLED
        for (int v = 0; v < WIDE; v++) sums[row][v] = splat(0);
    }
}

// Here and below, `low` and `high` count keys from the segment's start.
INLINE void score(int rows, const Job *job, const Segment *segment, long low, long high,
                  const float *queries, float *scores) {
    // Few rows mean a decode, which waits for memory: fetch each page's values beside its keys.
    const long dim = job->plan->dim;
    const long ahead = rows < BAND && !job->plan->latent ? job->plan->kv_heads * PAGE * dim : 0;
    for (long key = low; key < high; key += WIDE * LANES) {
        for (long at = 0; at < dim; at += DIMS) {
            floats sums[BAND][WIDE];
            const float *columns[WIDE];
            clear(rows, sums);
            UNROLLED
            for (int v = 0; v < WIDE; v++) {
                long first = key + v * LANES < high ? key + v * LANES : key;
                columns[v] = segment->keys[first / PAGE] + at * PAGE + first % PAGE;
            }
            accumulate(rows, sums, queries + at, job->stride, columns, PAGE, least(DIMS, dim - at),
                       ahead);
            UNROLLED
            for (int row = 0; row < rows; row++) {
                UNROLLED
                for (int v = 0; v < WIDE; v++) {
                    float *total = scores + row * SCORES + key + v * LANES;
                    store(total, at ? load(total) + sums[row][v] : sums[row][v]);
                }
            }
        }
    }
}

INLINE void mix(int rows, const Job *job, const Segment *segment, long low, long high,
                const float *weights, float *partials) {
    const long dim = job->plan->value_dim;
    for (long at = 0; at < dim; at += WIDE * LANES) {
        floats sums[BAND][WIDE];
        long places[WIDE];
        clear(rows, sums);
        UNROLLED
        for (int v = 0; v < WIDE; v++) places[v] = at + v * LANES < dim ? at + v * LANES : at;
        for (long key = low; key < high; key += PAGE) {
            const float *columns[WIDE];
            UNROLLED
            for (int v = 0; v < WIDE; v++) columns[v] = segment->values[key / PAGE] + places[v];
            accumulate(rows, sums, weights + key, SCORES, columns, dim, least(PAGE, high - key), 0);
        }
        UNROLLED
        for (int row = 0; row < rows; row++) {
            UNROLLED
            for (int v = 0; v < WIDE; v++)
                store(partials + row * job->stride + places[v], sums[row][v]);
        }
    }
}

static floats bias_of(const Job *job, const Row *row, ints keys) {
    ints distances = keys - row->position;
    if (job->bias == ALIBI) return job->biases[row->head] * to_floats(distances);
    if (job->bias == FALCON) {
        floats slope = round_to_bfloat16(splat(job->biases[row->head]));
        return round_to_bfloat16(slope * round_to_bfloat16(to_floats(keys))) * job->scale;
    }
    const float *middle = job->biases + row->head * (2 * job->reach + 1) + job->reach;
    floats biases = {0};
    for (int lane = 0; lane < LANES; lane++)
        biases[lane] = middle[most(-job->reach, least(distances[lane], job->reach))];
    return biases;
}

// Turns a row's scores into weights, and notes their peak and their sum.
static void weigh(const Job *job, const Row *row, long start, long low, long high, float *scores,
                  float *partial) {
    floats peaks = splat(LOWEST), masses = {0};
    for (long key = low; key < high; key += LANES) {
        ints keys = counting_from(start + key);
        floats values = load(scores + key);
        if (job->soft_cap)  // tanh(u) is 1 - 2 / (exp(2u) + 1)
            values = job->soft_cap * (1 - 2 / (exponential(values * (2 / job->soft_cap)) + 1));
        if (job->bias) values += bias_of(job, row, keys);
        values =
            choose((keys >= row->first_key) & (keys <= row->last_key), values, splat(-INFINITY));
        peaks = larger(peaks, values);
        store(scores + key, values);
    }
    float peak = largest_of(peaks);
    for (long key = low; key < high; key += LANES) {
        floats weights = exponential(load(scores + key) - peak);
        masses += weights;
        store(scores + key, weights);
    }
    partial[job->stride - 2] = peak, partial[job->stride - 1] = sum_of(masses);
}

INLINE void attend_band(int count, const Job *job, const Segment *segment, const Row *rows,
                        const float *queries, float *partials) {
    float scores[BAND * SCORES] ALIGNED;
    long low = most(rows[0].first_key - segment->start, 0) / PAGE * PAGE;
    long high = least(rows[count - 1].last_key + 1 - segment->start, SEGMENT);
    score(count, job, segment, low, high, queries, scores);
    for (int row = 0; row < count; row++)
        weigh(job, rows + row, segment->start, low, high, scores + row * SCORES,
              partials + row * job->stride);
    mix(count, job, segment, low, high, scores, partials);
}

// The first `dims` rows of a page of keys, as a page of values. Compilers make shuffles of this.
static void transpose_page(const float *keys, float *values, long dims) {
    typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
    long dim = 0;
    for (; dim + 4 <= dims; dim += 4)
        for (long key = 0; key < PAGE; key += 4) {
            const four *from = (const four *)(keys + dim * PAGE + key);
            four a = from[0], b = from[PAGE / 4], c = from[PAGE / 2], d = from[3 * PAGE / 4];
            four halves[] = {{a[0], b[0], a[1], b[1]}, {c[0], d[0], c[1], d[1]},
                             {a[2], b[2], a[3], b[3]}, {c[2], d[2], c[3], d[3]}};
            UNROLLED
            for (int i = 0; i < 4; i += 2) {
                four ab = halves[i], cd = halves[i + 1];
                *(four *)(values + (key + i) * dims + dim) = (four){ab[0], ab[1], cd[0], cd[1]};
                *(four *)(values + (key + i + 1) * dims + dim) = (four){ab[2], ab[3], cd[2], cd[3]};
            }
        }
    for (; dim < dims; dim++)
        for (long key = 0; key < PAGE; key++) values[key * dims + dim] = keys[dim * PAGE + key];
}

// A page is a whole number of vectors.
static void widen_fp8(float *to, const uint8_t *codes, long count, float scale) {
    for (long i = 0; i < count; i += LANES) store(to + i, from_fp8(codes + i) * (256 * scale));
}

// The pages are read where they lie, unless they hold narrower values or rows of part of a vector.
static Segment find_segment(const Job *job, const Tile *tile, long kv_head, long start,
                            long first_key, long last_key) {
    const Plan *plan = job->plan;
    const long size = PAGE * plan->dim;
    const int32_t *blocks =
        plan->block_tables + (long)tile->sequence * plan->table_width + start / PAGE;
    const int in_place = job->format == FLOAT32 && !job->cache_scales && plan->dim % LANES == 0;
    const int parts = plan->latent ? 1 : 2;
    float *copies = in_place && parts == 2 ? NULL : scratch(FOR_TASK, 2 * PAGES * size + LANES);
    Segment segment = {.start = start};
    for (long page = most(first_key - start, 0) / PAGE;
         page < PAGES && start + page * PAGE <= last_key; page++) {
        for (int is_value = 0; is_value < parts; is_value++) {
            long at = (((long)blocks[page] * parts + is_value) * plan->kv_heads + kv_head) * size;
            float *copy = in_place ? NULL : copies + (2 * page + is_value) * size;
            if (job->cache_scales)
                widen_fp8(copy, (const uint8_t *)job->cache + at, size,
                          job->cache_scales[is_value * plan->kv_heads + kv_head]);
            else if (copy) widen(copy, job->cache, job->format, at, size);
            (is_value ? segment.values : segment.keys)[page] =
                copy ? copy : (const float *)job->cache + at;
        }
        if (plan->latent) {
            float *values = copies + (2 * page + 1) * size;
            transpose_page(segment.keys[page], values, plan->value_dim);
            segment.values[page] = values;
        }
    }
    return segment;
}

static void attend_segment(const Job *job, const Tile *tile, long kv_head, long start,
                           const Row *rows, const float *queries, float *partials) {
    Segment segment =
        find_segment(job, tile, kv_head, start, rows[0].first_key, rows[tile->rows - 1].last_key);
    for (long first = 0, count; first < tile->rows; first += count) {
        const float *q = queries + first * job->stride;
        float *out = partials + first * job->stride;
        count = least(tile->rows - first, BAND);
        if (count == 5) count = 3;
        if (count == 1) attend_band(1, job, &segment, rows + first, q, out);
        else if (count == 2) attend_band(2, job, &segment, rows + first, q, out);
        else if (count == 3) attend_band(3, job, &segment, rows + first, q, out);
        else if (count == 4) attend_band(4, job, &segment, rows + first, q, out);
        else attend_band(BAND, job, &segment, rows + first, q, out);
    }
}

static void merge(const Job *job, float *total, const float *next) {
    const long peak = job->stride - 2, mass = job->stride - 1;
    float top = total[peak] > next[peak] ? total[peak] : next[peak];
    floats old = exponential(splat(total[peak] - top)), new = exponential(splat(next[peak] - top));
    for (long i = 0; i < job->plan->value_dim; i += LANES)
        store(total + i, load(total + i) * old + load(next + i) * new);
    total[peak] = top, total[mass] = total[mass] * old[0] + next[mass] * new[0];
}

static void read_queries(const Job *job, const Row *rows, long count, float *queries) {
    for (long row = 0; row < count; row++, queries += job->stride) {
        widen(queries, job->queries, job->format, rows[row].index * job->plan->dim, job->plan->dim);
        for (long i = 0; i < job->plan->dim; i += LANES)
            store(queries + i, load(queries + i) * job->scale);
    }
}

static float *stored_partials(const Job *job, long task, long segment) {
    return job->partials + (task * job->segments + segment) * job->plan->max_rows * job->stride;
}

static void attend_one_segment(const void *argument, long index) {
    const Job *job = argument;
    const long task = index / job->segments, segment = index % job->segments;
    const Tile *tile = job->plan->tiles + task % job->plan->tile_count;
    const long kv_head = task / job->plan->tile_count, count = tile->rows;
    Row rows[count];
    for (long row = 0; row < count; row++) rows[row] = row_of(job, tile, kv_head, row);
    if (segment < rows[0].first_key / SEGMENT || segment > rows[count - 1].last_key / SEGMENT)
        return;
    ROW(queries, count * job->stride);
    read_queries(job, rows, count, queries);
    attend_segment(job, tile, kv_head, segment * SEGMENT, rows, queries,
                   stored_partials(job, task, segment));
}

static void attend_tile(const void *argument, long task) {
    const Job *job = argument;
    const Tile *tile = job->plan->tiles + task % job->plan->tile_count;
    const long kv_head = task / job->plan->tile_count, count = tile->rows, stride = job->stride;
    Row rows[count];
    for (long row = 0; row < count; row++) rows[row] = row_of(job, tile, kv_head, row);
    ROW(queries, count * stride);
    ROW(totals, count * stride);
    ROW(fresh, count * stride);
    if (!job->partials) read_queries(job, rows, count, queries);
    for (long segment = rows[0].first_key / SEGMENT; segment <= rows[count - 1].last_key / SEGMENT;
         segment++) {
        const float *next = job->partials ? stored_partials(job, task, segment) : fresh;
        if (!job->partials)
            attend_segment(job, tile, kv_head, segment * SEGMENT, rows, queries, fresh);
        for (long row = 0; row < count; row++) {
            long first = rows[row].first_key / SEGMENT, at = row * stride;
            if (segment == first) memcpy(totals + at, next + at, stride * sizeof(float));
            else if (segment > first && segment <= rows[row].last_key / SEGMENT)
                merge(job, totals + at, next + at);
        }
    }
    const long dim = job->plan->value_dim;
    for (long row = 0; row < count; row++) {
        float *total = totals + row * stride, peak = total[stride - 2], mass = total[stride - 1];
        if (job->sinks) mass += exponential(splat(job->sinks[rows[row].head] - peak))[0];
        for (long i = 0; i < dim; i += LANES) store(total + i, load(total + i) / mass);
        narrow(job->out, job->format, rows[row].index * dim, total, dim);
    }
}

void attend(const Plan *plan, const void *queries, const void *cache, void *out,
            const float *biases, const float *sinks, const float *cache_scales, float scale,
            float soft_cap, Bias bias, int reach, int window, Format format) {
    Job job = {plan,
               queries,
               cache,
               out,
               biases,
               sinks,
               cache_scales,
               bias,
               reach,
               window,
               scale,
               soft_cap,
               format,
               round_up(plan->dim, LANES) + LANES,
               NULL,
               divide_up(plan->max_keys, SEGMENT)};
    const long tasks = (long)plan->tile_count * plan->kv_heads;
    long work = 2 * tasks * plan->max_keys * plan->dim;
    const long partials = tasks * job.segments * plan->max_rows * job.stride;
    // With too few tiles to go round, as when one sequence decodes, the threads share segments.
    const int few = thread_count() > 1 && tasks < 4 * thread_count();
    if (few && job.segments > 1 && partials <= MAX_PARTIALS) {
        job.partials = scratch(FOR_JOB, partials);
        run_tasks(attend_one_segment, &job, tasks * job.segments, work);
        work = tasks * job.segments * plan->max_rows * plan->dim;
    }
    run_tasks(attend_tile, &job, tasks, work);
}
