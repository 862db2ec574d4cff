// Matmuls with packed weights.
//
// A panel holds 32 outputs' weights, input by input, so each lane of a vector sums one output's
// terms in order, a segment at a time. No tile shape or thread count can change that order.

#include "matmul.h"

enum {
    PANEL = 32,
    HALF = PANEL / 2,
    STRIPS = HALF / LANES,  // a strip is one vector from each half of a panel
    STRIDE = 16,            // inputs are staged as [tile][input / STRIDE][row][input % STRIDE]
    SEGMENT = 128,          // inputs summed from scratch, which rounds less; no run is longer
    MAX_ROWS = REGISTERS == 32 ? 12 : 6,
    MAX_QUANTIZED_ROWS = 4,        // for more rows, it pays to unpack a panel once
    STAGED_PER_BLOCK = 96 * 1024,  // inputs that stay in the cache while the panels pass by
    PREFETCH_BYTES = 4096,
    // A row or two wait for memory, which a core reads a third faster from several places at once.
    STREAMS = 4,
    MAX_STREAMED_ROWS = 2,
    STREAM_PREFETCH_BYTES = 1024,
};

typedef struct {
    const uint8_t *codes, *exponents, *zeros;
    const float *scales, *table;
    long width, run;
    const uint8_t *ahead;  // what to prefetch, at `pace` bytes for each input
    long pace;
} Panel;

typedef struct {
    floats low, high;
} Strip;
typedef struct {
    Strip scales, offsets;
} Scaling;

INLINE long bytes_per_input(Format format) {
    return format == FLOAT32    ? 4 * PANEL
           : format <= BFLOAT16 ? 2 * PANEL
           : format <= FP8      ? PANEL
                                : HALF;
}

static Panel panel_of(const Matrix *matrix, long index) {
    Panel panel = {.table = matrix->table, .width = matrix->width, .run = matrix->run};
    panel.codes = matrix->codes + index * matrix->width * bytes_per_input(matrix->format);
    if (matrix->format > BFLOAT16) {
        long first = index * (matrix->width / matrix->run) * PANEL;
        if (matrix->exponents) panel.exponents = matrix->exponents + first;
        else panel.scales = matrix->scales + first;
        if (matrix->zeros) panel.zeros = matrix->zeros + first;
    }
    return panel;
}

INLINE floats scales_at(Format format, const Panel *panel, long at) {
    if (format == MXFP4)
        return larger((floats)(load_bytes(panel->exponents + at) << 23), splat(0x1p-127f));
    // FP8 is read as float16, whose exponent starts lower.
    return load(panel->scales + at) * (format == FP8 ? 256.f : 1.f);
}

INLINE Scaling scaling_of(Format format, const Panel *panel, long run, int strip) {
    long at = run * PANEL + strip * LANES;
    floats low = scales_at(format, panel, at), high = scales_at(format, panel, at + HALF);
    if (format != INT4 && format != INT8) return (Scaling){{low, high}};
    return (Scaling){{low, high},
                     {-low * to_floats(load_bytes(panel->zeros + at)),
                      -high * to_floats(load_bytes(panel->zeros + at + HALF))}};
}

// One input's weights. In bfloat16 and in 4 bits, outputs i and HALF + i share a word or a byte.
INLINE Strip decode(Format format, const uint8_t *codes, int strip, const float *table,
                    Scaling by) {
    int at = strip * LANES;
    floats low, high;
    if (format == FLOAT32) return (Strip){load(codes + 4 * at), load(codes + 4 * (at + HALF))};
    if (format == FLOAT16)
        return (Strip){from_float16(load_shorts(codes + 2 * at)),
                       from_float16(load_shorts(codes + 2 * (at + HALF)))};
    if (format == BFLOAT16) {
        words pairs = (words)load(codes + 4 * at);
        return (Strip){(floats)(pairs << 16), (floats)(pairs & 0xffff0000)};
    }
    if (format == FP8)
        return (Strip){from_fp8(codes + at) * by.scales.low,
                       from_fp8(codes + at + HALF) * by.scales.high};
    ints first = load_bytes(codes + at);
    if (format == TABLE4)
        return (Strip){look_up(table, first) * by.scales.low,
                       look_up(table, first >> 4) * by.scales.high};
    if (format == MXFP4)
        return (Strip){scale_mxfp4(table, first, 0, by.scales.low),
                       scale_mxfp4(table, first, 4, by.scales.high)};
    if (format == INT4) low = to_floats(first & 15), high = to_floats(first >> 4);
    else low = to_floats(first), high = to_floats(load_bytes(codes + at + HALF));
    return (Strip){multiply_add(low, by.scales.low, by.offsets.low),
                   multiply_add(high, by.scales.high, by.offsets.high)};
}

// A tile of few rows takes several strips at once, so that it has enough sums under way.
INLINE int strips_at_once(int tile_rows) { return tile_rows * STRIPS <= MAX_ROWS ? STRIPS : 1; }

// Adds STRIDE inputs to the sums of `rows` rows, for the strips from `first` on.
INLINE void multiply_stride(Format format, int rows, int first, const uint8_t *codes,
                            const float *x, const float *table, const Scaling *scalings,
                            const uint8_t *ahead, long pace, Strip sums[][STRIPS]) {
    const int strips = strips_at_once(rows), read_once = strips == STRIPS && rows <= 4;
    PAIRED
    for (const float *last = x + STRIDE; x < last; x++) {
        prefetch(ahead, read_once);
        if (format == FLOAT32) prefetch(ahead + 64, read_once);
        UNROLLED
        for (int s = 0; s < strips; s++) {
            Strip weights = decode(format, codes, first + s, table, scalings[s]);
            UNROLLED
            for (int row = 0; row < rows; row++) {
                floats input = splat(x[row * STRIDE]);
                Strip *sum = &sums[row][s];
                sum->low = multiply_add(weights.low, input, sum->low);
                sum->high = multiply_add(weights.high, input, sum->high);
            }
        }
        codes += bytes_per_input(format), ahead += pace;
    }
}

// Adds one segment of inputs to `out`, for the strips from `first` on.
INLINE void multiply_segment(Format format, int tile_rows, Panel *panel, const float *staged,
                             long start, int first, float *out) {
    const int strips = strips_at_once(tile_rows), quantized = format > BFLOAT16;
    const long end = least(start + SEGMENT, panel->width), pace = panel->pace;
    const long run = quantized ? panel->run : end - start;
    const uint8_t *codes = panel->codes + start * bytes_per_input(format), *ahead = panel->ahead;
    const float *x = staged + start * tile_rows, *table = panel->table;
    Strip sums[MAX_ROWS][STRIPS];
    Scaling scalings[STRIPS] = {0};
    UNROLLED
    for (int row = 0; row < tile_rows; row++) {
        UNROLLED
        for (int s = 0; s < strips; s++) sums[row][s] = (Strip){0};
    }
    for (long at = start; at < end; at += run) {
        UNROLLED
        for (int s = 0; s < strips * quantized; s++)
            scalings[s] = scaling_of(format, panel, at >> __builtin_ctzl(run), first + s);
        for (long left = run; left; left -= STRIDE, x += tile_rows * STRIDE) {
            multiply_stride(format, tile_rows, first, codes, x, table, scalings, ahead, pace, sums);
            codes += STRIDE * bytes_per_input(format), ahead += STRIDE * pace;
        }
    }
    UNROLLED
    for (int row = 0; row < tile_rows; row++) {
        UNROLLED
        for (int s = 0; s < strips; s++) {
            float *total = out + row * PANEL + (first + s) * LANES;
            store(total, load(total) + sums[row][s].low);
            store(total + HALF, load(total + HALF) + sums[row][s].high);
        }
    }
    panel->ahead = ahead;
}

INLINE void multiply_tile(Format format, int tile_rows, Panel *panel, const float *x, float *out) {
    for (long at = 0; at < tile_rows * PANEL; at += LANES) store(out + at, splat(0));
    for (long start = 0; start < panel->width; start += SEGMENT)
        for (int first = 0; first < STRIPS; first += strips_at_once(tile_rows))
            multiply_segment(format, tile_rows, panel, x, start, first, out);
}

// The smallest tile that is compiled and holds this many rows.
static int tile_rows_for(long rows) {
    return rows <= 2 ? rows : least(round_up(rows, MAX_ROWS == 12 ? 4 : 2), MAX_ROWS);
}

INLINE void multiply_any_tile(Format format, int rows, Panel *panel, const float *x, float *out) {
    if (rows == 1) multiply_tile(format, 1, panel, x, out);
    else if (rows == 2) multiply_tile(format, 2, panel, x, out);
    else if (rows == 4 || format > BFLOAT16) multiply_tile(format, 4, panel, x, out);
    else if (rows == 8 && MAX_ROWS > 8) multiply_tile(format, least(8, MAX_ROWS), panel, x, out);
    else multiply_tile(format, MAX_ROWS, panel, x, out);
}

// One stride of an unquantized panel, whose sums wait in `partial` between its turns.
INLINE void take_turn(Format format, int rows, const uint8_t *codes, const uint8_t *ahead,
                      const float *x, float *partial) {
    const int strips = strips_at_once(rows);
    const long pace = bytes_per_input(format) * strips / STRIPS;
    const Scaling unscaled[STRIPS] = {0};
    for (int first = 0; first < STRIPS; first += strips, ahead += STRIDE * pace) {
        Strip sums[MAX_STREAMED_ROWS][STRIPS];
        UNROLLED
        for (int i = 0; i < rows * strips; i++) {
            const float *at = partial + i / strips * PANEL + (first + i % strips) * LANES;
            sums[i / strips][i % strips] = (Strip){load(at), load(at + HALF)};
        }
        multiply_stride(format, rows, first, codes, x, NULL, unscaled, ahead, pace, sums);
        UNROLLED
        for (int i = 0; i < rows * strips; i++) {
            float *at = partial + i / strips * PANEL + (first + i % strips) * LANES;
            Strip sum = sums[i / strips][i % strips];
            store(at, sum.low), store(at + HALF, sum.high);
        }
    }
}

// Neighbouring panels take turns. Each sum has the same terms, in the same order, as in a tile.
INLINE void multiply_streams(Format format, int rows, const Panel *panel, long streams,
                             const float *x, float *out) {
    const long size = panel->width * bytes_per_input(format), count = streams * rows * PANEL;
    float partials[STREAMS * MAX_STREAMED_ROWS * PANEL] ALIGNED;
    for (long i = 0; i < count; i += LANES) store(out + i, splat(0)), store(partials + i, splat(0));
    for (long input = 0; input < panel->width; x += rows * STRIDE) {
        long at = input * bytes_per_input(format), ahead = at + STREAM_PREFETCH_BYTES;
        if (ahead >= size) ahead += (streams - 1) * size;  // into the next task's panels
        for (long stream = 0; stream < streams; stream++) {
            const uint8_t *codes = panel->codes + stream * size;
            take_turn(format, rows, codes + at, codes + ahead, x, partials + stream * rows * PANEL);
        }
        input += STRIDE;
        if (input % SEGMENT && input < panel->width) continue;
        for (long i = 0; i < count; i += LANES)
            store(out + i, load(out + i) + load(partials + i)), store(partials + i, splat(0));
    }
}

INLINE void multiply_any_streams(Format format, int rows, const Panel *panel, long streams,
                                 const float *x, float *out) {
    if (rows == 1) multiply_streams(format, 1, panel, streams, x, out);
    else multiply_streams(format, 2, panel, streams, x, out);
}

INLINE void unpack_panel(Format format, const Panel *panel, float *to) {
    const uint8_t *codes = panel->codes;
    for (long index = 0; index * panel->run < panel->width; index++) {
        Scaling scalings[STRIPS];
        UNROLLED
        for (int s = 0; s < STRIPS; s++) scalings[s] = scaling_of(format, panel, index, s);
        for (long left = panel->run; left; left--, codes += bytes_per_input(format), to += PANEL) {
            UNROLLED
            for (int s = 0; s < STRIPS; s++) {
                Strip weights = decode(format, codes, s, panel->table, scalings[s]);
                store(to + s * LANES, weights.low), store(to + s * LANES + HALF, weights.high);
            }
        }
    }
}

#define TILES(format)                                                                  \
    static void tiles_##format(int tile_rows, Panel *panel, const float *x, float *out) { \
        multiply_any_tile(format, tile_rows, panel, x, out);                              \
    }
TILES(FLOAT32)
TILES(FLOAT16)
TILES(BFLOAT16)
TILES(INT8)
TILES(FP8)
TILES(INT4)
TILES(TABLE4)
TILES(MXFP4)

static void (*const TILES_OF[])(int, Panel *, const float *, float *) = {
    tiles_FLOAT32, tiles_FLOAT16, tiles_BFLOAT16, tiles_INT8,
    tiles_FP8,     tiles_INT4,    tiles_TABLE4,   tiles_MXFP4,
};

static void unpack(Format format, const Panel *panel, float *to) {
    if (format == INT8) unpack_panel(INT8, panel, to);
    else if (format == FP8) unpack_panel(FP8, panel, to);
    else if (format == INT4) unpack_panel(INT4, panel, to);
    else if (format == TABLE4) unpack_panel(TABLE4, panel, to);
    else unpack_panel(MXFP4, panel, to);
}

static void round_to_fp8(float *row, long count) {
    floats sizes = splat(1e-12f);
    for (long i = 0; i < count; i += LANES) sizes = larger(sizes, magnitude(load(row + i)));
    float largest = largest_of(sizes);
    for (long i = 0; i < count; i += LANES) {
        floats scaled = load(row + i) * (448 / largest);
        floats octave = larger((floats)((words)scaled & 0x7f800000), splat(0x1p-6f));
        floats big = octave * 0x1.8p20f;  // adding it leaves three bits after the leading one
        store(row + i, (scaled + big - big) * (largest / 448));
    }
}

static void stage_tile(const void *job, long tile) {
    const Matmul *p = job;
    const Matrix *matrix = p->matrix;
    const long first = tile * p->tile_rows, rows = least(p->tile_rows, p->rows - first);
    const long tile_rows = tile_rows_for(rows), inputs = matrix->inputs, width = matrix->width;
    ROW(values, width);
    for (long row = 0; row < tile_rows; row++) {
        long filled = row < rows ? inputs : 0;
        if (filled) {
            long source = p->gather ? p->gather[first + row] : first + row;
            widen(values, p->x, p->format, source * p->x_stride, inputs);
        }
        if (matrix->rounds_inputs) round_to_fp8(values, filled);
        memset(values + filled, 0, (width - filled) * sizeof(float));
        float *to = p->staged + first * width + row * STRIDE;
        for (long at = 0; at < width; at += STRIDE, to += tile_rows * STRIDE) {
            if (!matrix->order) memcpy(to, values + at, STRIDE * sizeof(float));
            else
                for (int i = 0; i < STRIDE; i++)
                    to[i] = matrix->order[at + i] < 0 ? 0 : values[matrix->order[at + i]];
        }
    }
}

// Adds the bias to one panel's sums, and stores them in the rows from `first` on.
static void write_sums(const Matmul *p, long panel, long first, long rows, float *sums) {
    const Matrix *matrix = p->matrix;
    const long column = panel * PANEL;
    for (long row = first; row < first + rows; row++, sums += PANEL) {
        for (int i = 0; matrix->bias && i < PANEL; i += LANES)
            store(sums + i, load(sums + i) + load(matrix->bias + column + i));
        narrow(p->y, p->format, row * p->y_stride + column, sums,
               least(PANEL, matrix->outputs - column));
    }
}

static void multiply_panel(const Matmul *p, long index) {
    const Matrix *matrix = p->matrix;
    Format format = matrix->format;
    Panel panel = panel_of(matrix, index);

    // One pass runs just behind its prefetches. Several share the fetching of the next panel.
    long passes = divide_up(p->rows, p->tile_rows) * STRIPS / strips_at_once(p->tile_rows);
    panel.pace = divide_up(bytes_per_input(format), passes);
    panel.ahead =
        panel.codes + (passes > 1 ? panel.width * bytes_per_input(format) : PREFETCH_BYTES);
    if (format > BFLOAT16 && p->tile_rows > MAX_QUANTIZED_ROWS) {
        float *unpacked = scratch(FOR_TASK, panel.width * PANEL);
        unpack(format, &panel, unpacked);
        format = FLOAT32, panel.codes = (const uint8_t *)unpacked;
    }
    for (long first = 0; first < p->rows; first += p->tile_rows) {
        float sums[MAX_ROWS * PANEL] ALIGNED;
        long rows = least(p->tile_rows, p->rows - first);
        TILES_OF[format](tile_rows_for(rows), &panel, p->staged + first * panel.width, sums);
        write_sums(p, index, first, rows, sums);
    }
}

static int is_streamed(const Matmul *p) {
    return p->rows <= MAX_STREAMED_ROWS && p->matrix->format <= BFLOAT16;
}

static void stream_panels(const Matmul *p, long first, long count) {
    const Panel panel = panel_of(p->matrix, first);
    float sums[STREAMS * MAX_STREAMED_ROWS * PANEL] ALIGNED;
    if (p->matrix->format == FLOAT32)
        multiply_any_streams(FLOAT32, p->rows, &panel, count, p->staged, sums);
    else if (p->matrix->format == FLOAT16)
        multiply_any_streams(FLOAT16, p->rows, &panel, count, p->staged, sums);
    else multiply_any_streams(BFLOAT16, p->rows, &panel, count, p->staged, sums);
    for (long i = 0; i < count; i++)
        write_sums(p, first + i, 0, p->rows, sums + i * p->rows * PANEL);
}

typedef struct {
    const Matmul *group;
    long panels, tasks;  // of each matmul
} Sharing;

static void multiply_share(const void *job, long index) {
    const Sharing *sharing = job;
    const Matmul *p = sharing->group + index / sharing->tasks;
    const long task = index % sharing->tasks, first = task * sharing->panels / sharing->tasks;
    const long end = (task + 1) * sharing->panels / sharing->tasks;
    if (is_streamed(p)) return stream_panels(p, first, end - first);
    for (long panel = first; panel < end; panel++) multiply_panel(p, panel);
}

// A task is one panel. If any are streamed it is several, as long as every thread gets its share.
static void multiply_staged(const Matmul *group, long count, long work) {
    const long panels = divide_up(group->matrix->outputs, PANEL);
    const long fewest = round_up(divide_up(panels, STREAMS), divide_up(thread_count(), count));
    Sharing sharing = {group, panels, panels};
    for (long i = 0; i < count; i++)
        if (is_streamed(group + i)) sharing.tasks = least(panels, fewest);
    run_tasks(multiply_share, &sharing, count * sharing.tasks, work);
}

// The rows are spread evenly over as few tiles as can hold them.
static long even_tile_rows(long rows) {
    return tile_rows_for(divide_up(rows, divide_up(rows, MAX_ROWS)));
}

void multiply(const Matrix *matrix, const char *x, char *y, int rows, Format format) {
    if (!rows) return;
    const long width = matrix->width, size = value_size(format);
    const long tile_rows = even_tile_rows(rows);
    const long tiles = divide_up(rows, tile_rows);
    const long blocks = divide_up(tiles, most(STAGED_PER_BLOCK / width / tile_rows, 8));
    const long block = divide_up(tiles, blocks) * tile_rows;
    Matmul p = {matrix, .x_stride = matrix->inputs, matrix->outputs, format,
                .staged = scratch(FOR_JOB, block * width), tile_rows};
    for (long first = 0; first < rows; first += block) {
        p.x = x + first * matrix->inputs * size, p.y = y + first * matrix->outputs * size;
        p.rows = least(block, rows - first);
        run_tasks(stage_tile, &p, divide_up(p.rows, tile_rows), p.rows * width);
        expect_to_read(matrix->next_codes, matrix->next_bytes);
        multiply_staged(&p, 1, p.rows * width * matrix->outputs);
    }
}

static void stage_member(const void *job, long member) {
    const Matmul *p = (const Matmul *)job + member;
    for (long tile = 0; tile * p->tile_rows < p->rows; tile++) stage_tile(p, tile);
}

static long staged_count(const Matmul *p) {
    return round_up(p->rows, p->tile_rows) * p->matrix->width;
}

void multiply_grouped(Matmul *group, long count) {
    if (!count) return;
    long total = 0;
    for (Matmul *p = group; p < group + count; p++) {
        p->tile_rows = even_tile_rows(p->rows);
        total += staged_count(p);
    }
    float *staged = scratch(FOR_JOB, total);
    for (Matmul *p = group; p < group + count; staged += staged_count(p++)) p->staged = staged;
    run_tasks(stage_member, group, count, total);
    multiply_staged(group, count, total * group->matrix->outputs);
}

// Each head has its own matrix. x is [row][head][input] with these strides, and y is dense.
void multiply_heads(const Matrix *const *matrices, const char *x, char *y, long row_stride,
                    long head_stride, int rows, int heads, Format format) {
    const long outputs = matrices[0]->outputs, size = value_size(format);
    Matmul group[heads];
    for (long first = 0; first < rows; first += GROUP_ROWS) {
        for (long head = 0; head < heads; head++)
            group[head] = (Matmul){matrices[head],
                                   x + (first * row_stride + head * head_stride) * size,
                                   y + (first * heads + head) * outputs * size,
                                   least(GROUP_ROWS, rows - first),
                                   row_stride,
                                   heads * outputs,
                                   format};
        multiply_grouped(group, heads);
    }
}

// Rows of an unquantized matrix. A row that it does not have is zeros.
void read_rows(const Matrix *matrix, const int32_t *ids, int count, void *y, Format format) {
    const long inputs = matrix->inputs, size = value_size(matrix->format);
    ROW(gathered, inputs);
    ROW(values, inputs);
    for (long row = 0; row < count; row++) {
        memset(gathered, 0, sizeof gathered);
        if (ids[row] >= 0 && ids[row] < matrix->outputs) {
            long place = ids[row] % PANEL;
            if (matrix->format == BFLOAT16) place = place % HALF * 2 + place / HALF;
            const uint8_t *from = panel_of(matrix, ids[row] / PANEL).codes + place * size;
            for (long i = 0; i < inputs; i++, from += PANEL * size) {
                if (size == 2) memcpy((char *)gathered + 2 * i, from, 2);
                else memcpy(gathered + i, from, 4);
            }
        }
        widen(values, gathered, matrix->format, 0, inputs);
        narrow(y, format, row * inputs, values, inputs);
    }
}
