// Attention for steps with prompts, on Hopper. TYPE is "bf16" or "f16".
//
// It runs the wide jobs of plan.py with the arithmetic of kernel.py, operation for operation. One
// producer warp takes jobs and copies their pages into a ring in shared memory. Each consumer, a
// warp group, has 64 of a job's rows, so a page is read once for all of them.

#include "prefill.cuh"

constexpr int PAGE = 64, SEGMENT = 512, HEADER = 4, JOB_FIELDS = 6;  // as in plan.py
constexpr int TILE = 64;  // rows of a consumer
constexpr float LOG2_E = 1.4426950408889634f, NO_PEAK = -1e30f;

struct Arguments {
    const u16* queries;
    const int *positions, *last_keys, *plan;  // last_keys may be null
    int* tickets;
    u16* result;
    float *float_result, *part_totals, *part_stats;  // there is one of the two results
    const float* sinks;
    float4* overflow;  // for the merged totals that shared memory has no room for
    float scale;
    int window, causal;
};

struct Keys {
    int low, high;
    int unmasked_low, unmasked_high;  // those that every row sees
};

struct Job {
    int first, rows, kv_head, split;  // no rows: there are no more jobs
    Keys keys;
};

template <int SLOTS>
struct Barriers {
    u64 filled[SLOTS], emptied[SLOTS];

    __device__ void open(int readers) {
        if (threadIdx.x >= SLOTS) return;
        open_barrier(filled + threadIdx.x, 1), open_barrier(emptied + threadIdx.x, readers);
        fence_shared();
    }
};

// One warp's place in a ring.
template <int SLOTS>
struct Cursor {
    Barriers<SLOTS>& barriers;
    int slot = 0, parity = 0;

    __device__ int next_filled() { return next(barriers.filled, parity); }
    __device__ int next_empty() { return next(barriers.emptied, parity ^ 1); }
    __device__ void publish(int at) { arrive(barriers.filled + at); }
    __device__ void release(int at) { arrive(barriers.emptied + at); }

    __device__ int next(u64* awaited, int phase) {
        const int at = slot;
        await_phase(awaited + at, phase);
        if (++slot == SLOTS) slot = 0, parity ^= 1;
        return at;
    }
};

// How the tensor cores find an operand: lines of 64 dims, swizzled, in groups of eight. The next
// group is `stride` bytes on. In a page, the next 64 dims come after all the lines of these.
__device__ u64 describe(const void* start, int stride = 1024) {
    const u32 low = (PAGE * 128 / 16 << 16) + (address(start) & 0x3FFFF) / 16;
    return u64(1 << 30 | stride / 16) << 32 | low;
}

// The fields after GROUP are those of `Variant` in prefill.py.
template <int DIM, int KV_HEADS, int GROUP, int CONSUMERS, int SLOTS, int HELD, int QUERY_DIMS>
struct Attention {
    static constexpr int HEADS = KV_HEADS * GROUP, WARPS = 4 * CONSUMERS, JOBS = 2;
    static constexpr bool QUERIES_IN_REGISTERS = QUERY_DIMS == DIM;
    static constexpr int QUADS = DIM / 8;  // of a thread's totals; HELD fit in shared memory

    // A warp's 16 rows of queries, and later of results, swizzled like a page.
    using Tile = uint4[2][DIM / 64][8][8];

    struct Shared {
        char pages[SLOTS][PAGE * DIM * 2];
        // Queries that move on to registers only pass through the room of the merged totals.
        char room[WARPS * (HELD * 32 * 16 + (QUERIES_IN_REGISTERS ? 0 : sizeof(Tile)))];
        Job jobs[JOBS];
        Barriers<SLOTS> page_barriers;
        Barriers<JOBS> job_barriers;
    };
    static_assert(sizeof(Shared) <= 227 * 1024);
    static_assert(!QUERIES_IN_REGISTERS || HELD * 32 * 16 >= sizeof(Tile));

    const Arguments& args;
    Shared& shared;
    const int warp = uniform(threadIdx.x / 32);
    u32 lane = threadIdx.x % 32;
    Cursor<SLOTS> pages{shared.page_barriers};
    Cursor<JOBS> jobs{shared.job_barriers};

    // A thread has two rows, eight apart, and two of every eight columns: see `half` and `column`.
    u32 queries[QUERY_DIMS ? QUERY_DIMS / 4 : 1], weights[PAGE / 4];
    float scores[PAGE / 2], total[DIM / 2], peak[2], mass[2], decay[2];
    // Each of the four lanes that share two rows keeps one of the four values of these.
    int key_bounds;      // the rows' first keys, and their last
    float merged_stats;  // of the segments merged so far: the rows' peaks, and their masses

    __device__ static int half(int at) { return at / 2 % 2; }
    __device__ int column(int at) const { return at / 4 * 8 + lane % 4 * 2 + at % 2; }
    __device__ int own_row(int half) const { return lane / 4 + 8 * half; }
    template <class Value>
    __device__ static Value from_lane(Value value, int of_four) {
        return __shfl_sync(~0u, value, of_four, 4);
    }

    __device__ static int token(const Job& job, int row) { return u32(job.first + row) / GROUP; }
    __device__ static int head(const Job& job, int row) {
        return job.kv_head * GROUP + u32(job.first + row) % GROUP;
    }
    __device__ static u64 cell(const Job& job, int row) {
        return u64(token(job, row) * HEADS + head(job, row)) * DIM;
    }

    // The producer

    __device__ void produce(const TensorMap& cache) {
        const int turns = args.plan[0] * KV_HEADS;
        for (int turn = blockIdx.x; turn < turns;) {
            const int* fields = args.plan + args.plan[1] + turn / KV_HEADS * JOB_FIELDS;
            const int* table = args.plan + fields[2];
            const Job job = read_job(fields, turn % KV_HEADS);
            announce(job);
            for (int at = lane; at < job.rows * (DIM / 64); at += 32)
                prefetch(args.queries + cell(job, at / (DIM / 64)) + at % (DIM / 64) * 64);
            await_inputs();
            // A page's keys are needed together with the values of the one before.
            int values = -1;
#pragma unroll 1
            for (int at = job.keys.low; at < job.keys.high; at += PAGE) {
                const int keys = table[at / PAGE] * 2 * KV_HEADS + job.kv_head;
                copy_page(cache, keys);
                if (values >= 0) copy_page(cache, values);
                values = keys + KV_HEADS;
            }
            copy_page(cache, values);
            if (turns <= gridDim.x) break;
            turn = gridDim.x + uniform(lane ? 0 : atomicAdd(args.tickets, 1));
        }
        announce(Job{});
        if (blockIdx.x == 0) await_inputs();  // even if there was no job
    }

    __device__ Job read_job(const int* fields, int kv_head) const {
        Job job{fields[0], fields[1], kv_head, fields[5], {fields[3], fields[4], 0, fields[4]}};
        Keys& keys = job.keys;
        int earliest = 1 << 30, latest = 0;
#pragma unroll 1
        for (int at = token(job, 0) + lane; at <= token(job, job.rows - 1); at += 32)
            earliest = min(earliest, args.positions[at]), latest = max(latest, args.positions[at]);
        earliest = __reduce_min_sync(~0u, earliest), latest = __reduce_max_sync(~0u, latest);
        if (args.causal) keys.unmasked_high = earliest + 1;
        if (args.window) {
            keys.unmasked_low = latest - args.window + 1;
            // There is always a page, though it may be masked whole.
            keys.low = min(max(keys.low, earliest - args.window + 1), keys.high - 1) / PAGE * PAGE;
        }
        return job;
    }

    __device__ void announce(const Job& job) {
        const int slot = jobs.next_empty();
        if (lane == 0) shared.jobs[slot] = job;
        __syncwarp();
        jobs.publish(slot);
    }

    __device__ void copy_page(const TensorMap& cache, int page) {
        const int slot = pages.next_empty();
        if (lane == 0)
            copy_box(shared.pages[slot], cache, page * PAGE, shared.page_barriers.filled + slot);
        __syncwarp();
    }

    // The consumers

    __device__ void consume() {
        if (warp / 4 == CONSUMERS - 1) pass_turn();
        while (true) {
            const int slot = jobs.next_filled();
            const Job& job = shared.jobs[slot];
            const int rows = uniform(job.rows);
            if (!rows) return;
            if (warp / 4 * TILE < rows) attend(job);
            else sit_out(job);
            __syncwarp();
            jobs.release(slot);
        }
    }

    // They take turns at the tensor cores, so that one's softmax runs beside another's matmuls.
    __device__ void await_turn() const { sync_named<256>(1 + warp / 4); }
    __device__ void pass_turn() const { arrive_named<256>(1 + (warp / 4 + 1) % CONSUMERS); }

    __device__ void sit_out(const Job& job) {
        const int count = uniform((job.keys.high - job.keys.low + PAGE - 1) / PAGE);
#pragma unroll 1
        for (int turn = 0; turn < count + 1; ++turn) {
            await_turn(), pass_turn();
            if (turn < count) pages.release(pages.next_filled());
            if (turn > 0) pages.release(pages.next_filled());
        }
    }

    __device__ void attend(const Job& job) {
        const Keys keys{uniform(job.keys.low), uniform(job.keys.high),
                        uniform(job.keys.unmasked_low), uniform(job.keys.unmasked_high)};
        await_inputs();
        load_rows(job);
        clear_stats();
        walk(keys);
        merge<false>(keys.low / SEGMENT < (keys.high - 1) / SEGMENT);
        store_rows(job);
    }

    // A page's softmax runs while the tensor cores sum the values of the page before.
    //
    // Keep the first page's scores outside the loop. Without that, at 64 dims, ptxas 12.8 and 13.0
    // put the weights in the queries' registers, and every page after the first is scored wrongly.
    __device__ void walk(const Keys& keys) {
        score_page();
        mask(keys, keys.low), softmax(), pack_weights();
        bool fresh = true;  // the weights are of a segment's first page
#pragma unroll 1
        for (int at = keys.low + PAGE; at < keys.high; at += PAGE) {
            await_turn();
            const int key_slot = start_scores();
            const int value_slot = start_values(!fresh);
            pass_turn();
            await_sums<1>(scores);
            pages.release(key_slot);
            fresh = at % SEGMENT == 0;
            if (fresh) {
                await_values(value_slot);
                merge<true>(at - keys.low > SEGMENT), clear_stats();
            }
            mask(keys, at), softmax();
            pin(scores);
            if (fresh) {
                await_sums_again();
            } else {
                await_values(value_slot);
                rescale();
            }
            pack_weights();
        }
        await_turn();
        const int value_slot = start_values(!fresh);
        pass_turn();
        await_values(value_slot);
    }

    __device__ void score_page() {
        await_turn();
        const int slot = start_scores();
        pass_turn();
        await_sums<0>(scores);
        pages.release(slot);
    }

    __device__ void await_values(int slot) {
        await_sums<0>(total);
        pin(weights);
        pages.release(slot);
    }

    template <bool PARKS>
    __device__ void merge(bool any_parked) {
        float old_gain[2], new_gain[2];
        forget_lane();
        merge_stats(old_gain, new_gain);
        if (PARKS) park_stats();
        merge_total<PARKS>(old_gain, new_gain, any_parked);
    }

    // Or the compiler would keep each address that depends on it in a register, for ever.
    __device__ void forget_lane() { lane = read_lane(); }

    __device__ char* tile(int of_warp) const {
        return shared.room + of_warp * (QUERIES_IN_REGISTERS ? HELD * 32 * 16 : sizeof(Tile));
    }

    __device__ uint4& eight_dims(int row, int dim) const {
        Tile& own = *reinterpret_cast<Tile*>(tile(warp));
        return own[row / 8][dim / 64][row % 8][dim / 8 % 8 ^ row % 8];
    }

    // The place of this thread's columns `at` and `at + 1`.
    __device__ u32& two_dims(int at) const {
        return reinterpret_cast<u32*>(&eight_dims(own_row(half(at)), at / 4 * 8))[lane % 4];
    }

    __device__ void load_rows(const Job& shared_job) {
        const Job job = shared_job;
        forget_lane();
#pragma unroll
        for (int step = 0; step < DIM / 16; ++step) {
            const int at = (step * 32 + lane) * 8, row = warp * 16 + at / DIM;
            start_copy(eight_dims(at / DIM, at % DIM),
                       args.queries + cell(job, min(row, job.rows - 1)) + at % DIM);
        }
        const int at = token(job, min(warp * 16 + own_row(lane % 2), job.rows - 1));
        const int position = args.positions[at];
        int last = args.causal ? position : job.keys.high - 1;
        if (args.last_keys) last = args.last_keys[at];
        key_bounds = lane & 2 ? last : args.window ? position - args.window + 1 : 0;
        merged_stats = lane & 2 ? 0 : NO_PEAK;
        await_copies();
        __syncwarp();
#pragma unroll
        for (int at = 0; at < QUERY_DIMS / 2; at += 2) queries[at / 2] = two_dims(at);
        if (QUERY_DIMS) pin(queries);
        if constexpr (QUERIES_IN_REGISTERS) __syncwarp();
        else fence_shared(), sync_named<128>(1 + CONSUMERS + warp / 4);
    }

    // Both return the page's slot, to be released when the sums are done.
    __device__ int start_scores() {
        const int slot = pages.next_filled();
        const u64 keys = describe(shared.pages[slot]);
        const u64 rows = describe(tile(warp / 4 * 4), sizeof(Tile) / 2);
        begin_sums();
#pragma unroll
        for (int dim = 0; dim < DIM; dim += 16) {
            const int lines = dim / 64 * 128 / 16, along = dim % 64 * 2 / 16;
            if (dim < QUERY_DIMS)
                add_scores(scores, queries + dim / 4, keys + PAGE * lines + along, dim == 0);
            else
                add_scores(scores, rows + 8 * lines + along, keys + PAGE * lines + along, dim == 0);
        }
        commit_sums();
        return slot;
    }

    __device__ int start_values(bool keep) {
        const int slot = pages.next_filled();
        const u64 values = describe(shared.pages[slot]);
        pin(total), pin(weights);
        begin_sums();
#pragma unroll
        for (int key = 0; key < PAGE; key += 16) add_16_values(values, key, keep);
        commit_sums();
        return slot;
    }

    __device__ void add_16_values(u64 values, int key, bool keep) {
        constexpr int DIMS = DIM < 128 ? DIM : 128;
#pragma unroll
        for (int dim = 0; dim < DIM; dim += DIMS) {
            const int line = dim / 64 * PAGE + key;
            add_values<DIMS>(total + dim / 2, weights + key / 4, values + line * 128 / 16,
                             keep || key);
        }
    }

    __device__ void mask(const Keys& keys, int first) {
        if (first >= keys.unmasked_low && first + PAGE <= keys.unmasked_high) return;
        forget_lane();
        const int own = first + column(0);
        const int lows[2] = {from_lane(key_bounds, 0) - own, from_lane(key_bounds, 1) - own};
        const int highs[2] = {from_lane(key_bounds, 2) - own, from_lane(key_bounds, 3) - own};
#pragma unroll
        for (int at = 0; at < PAGE / 2; ++at) {
            const int key = at / 4 * 8 + at % 2;
            if (key < lows[half(at)] || key > highs[half(at)])
                scores[at] = -__int_as_float(0x7F800000);
        }
    }

    __device__ void softmax() {
        float sum[2];
        raise_peak(), weigh(sum), add_mass(sum);
    }

    __device__ void raise_peak() {
        const float factor = args.scale * LOG2_E;
        float top[2] = {scores[0], scores[2]};
#pragma unroll
        for (int at = 1; at < PAGE / 2; ++at)
            if (at != 2) top[half(at)] = fmaxf(top[half(at)], scores[at]);
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            top[h] = fmaxf(top[h], __shfl_xor_sync(~0u, top[h], 2));
            top[h] = fmaxf(top[h], __shfl_xor_sync(~0u, top[h], 1));
            top[h] = fmaxf(peak[h], top[h] * factor);
            decay[h] = power_of_2(peak[h] - top[h]), peak[h] = top[h];
        }
    }

    __device__ void weigh(float (&sum)[2]) {
        const float factor = args.scale * LOG2_E;
#pragma unroll
        for (int at = 0; at < PAGE / 2; ++at) {
            scores[at] = power_of_2(fmaf(scores[at], factor, -peak[half(at)]));
            sum[half(at)] = at == 0 || at == 2 ? scores[at] : sum[half(at)] + scores[at];
        }
    }

    __device__ void add_mass(float (&sum)[2]) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            sum[h] += __shfl_xor_sync(~0u, sum[h], 2);
            sum[h] += __shfl_xor_sync(~0u, sum[h], 1);
            mass[h] = fmaf(mass[h], decay[h], sum[h]);
        }
    }

    __device__ void pack_weights() {
#pragma unroll
        for (int at = 0; at < PAGE / 2; at += 2) {
            weights[at / 2] = pack(scores[at], scores[at + 1]);
            pin(weights[at / 2]);
        }
    }

    __device__ void rescale() {
#pragma unroll
        for (int at = 0; at < DIM / 2; ++at) total[at] *= decay[half(at)];
        pin(total);
    }

    __device__ void clear_stats() { peak[0] = peak[1] = NO_PEAK, mass[0] = mass[1] = 0; }

    __device__ void merge_stats(float (&old_gain)[2], float (&new_gain)[2]) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const float old_peak = from_lane(merged_stats, h);
            const float old_mass = from_lane(merged_stats, 2 + h);
            const float top = fmaxf(old_peak, peak[h]);
            old_gain[h] = power_of_2(old_peak - top), new_gain[h] = power_of_2(peak[h] - top);
            peak[h] = top, mass[h] = fmaf(old_mass, old_gain[h], mass[h] * new_gain[h]);
        }
    }

    __device__ void park_stats() {
        merged_stats = lane & 2 ? (lane & 1 ? mass[1] : mass[0]) : (lane & 1 ? peak[1] : peak[0]);
    }

    // Until a first segment has been parked, the room holds anything.
    template <bool PARKS>
    __device__ void merge_total(float (&old_gain)[2], float (&new_gain)[2], bool any_parked) {
        float4* end = reinterpret_cast<float4*>(shared.room + sizeof(shared.room));
        float4* near = end - (WARPS - warp) * HELD * 32;
        float4* far = args.overflow + (blockIdx.x * WARPS + warp) * (QUADS - HELD) * 32;
#pragma unroll
        for (int at = 0; at < DIM / 2; ++at) total[at] *= new_gain[half(at)];
        if (any_parked) {
#pragma unroll
            for (int quad = QUADS - 1; quad >= 0; --quad) {
                const float4 old =
                    quad < HELD ? near[quad * 32 + lane] : __ldcg(far + (quad - HELD) * 32 + lane);
                const float olds[4] = {old.x, old.y, old.z, old.w};
#pragma unroll
                for (int at = 4 * quad; at < 4 * quad + 4; ++at)
                    total[at] = fmaf(olds[at % 4], old_gain[half(at)], total[at]);
            }
        }
        if (PARKS) {
#pragma unroll
            for (int quad = 0; quad < QUADS; ++quad) {
                const float* sums = total + 4 * quad;
                const float4 merged{sums[0], sums[1], sums[2], sums[3]};
                if (quad < HELD) near[quad * 32 + lane] = merged;
                else __stcg(far + (quad - HELD) * 32 + lane, merged);
            }
        }
    }

    __device__ void store_floats(float* row, int h) const {
#pragma unroll
        for (int at = 2 * h; at < DIM / 2; at += 4)
            *reinterpret_cast<float2*>(row + column(at)) = {total[at], total[at + 1]};
    }

    __device__ void store_rows(const Job& shared_job) {
        const Job job = shared_job;
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int row = warp * 16 + own_row(h);
            if (row >= job.rows) continue;
            if (job.split) {
                const int part = args.plan[HEADER + token(job, row)] + job.split - 1;
                const u64 slot = part * HEADS + head(job, row);
                reinterpret_cast<float2*>(args.part_stats)[slot] = {peak[h], mass[h]};
                store_floats(args.part_totals + slot * DIM, h);
                continue;
            }
            if (args.sinks) mass[h] += power_of_2(args.sinks[head(job, row)] * LOG2_E - peak[h]);
#pragma unroll
            for (int at = 0; at < DIM / 2; ++at)
                if (half(at) == h) total[at] = divide(total[at], mass[h]);
            if (args.float_result) store_floats(args.float_result + cell(job, row), h);
        }
        if (job.split || args.float_result) return;
        __syncwarp();
#pragma unroll
        for (int at = 0; at < DIM / 2; at += 2) two_dims(at) = pack(total[at], total[at + 1]);
        __syncwarp();
#pragma unroll
        for (int step = 0; step < DIM / 16; ++step) {
            const int at = (step * 32 + lane) * 8, row = warp * 16 + at / DIM;
            uint4* target = reinterpret_cast<uint4*>(args.result + cell(job, row) + at % DIM);
            if (row < job.rows) *target = eight_dims(at / DIM, at % DIM);
        }
    }
};

template <int DIM, int KV_HEADS, int GROUP, int CONSUMERS, int... REST>
__global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1) prefill_attention(
    const __grid_constant__ TensorMap cache, const __grid_constant__ Arguments args
) {
    using Program = Attention<DIM, KV_HEADS, GROUP, CONSUMERS, REST...>;
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<typename Program::Shared*>(memory);
    shared.page_barriers.open(Program::WARPS), shared.job_barriers.open(Program::WARPS);
    __syncthreads();
    Program program{args, shared};
    static_assert(CONSUMERS == 2 || CONSUMERS == 3);
    // The consumers get exactly the registers that the producer's warp group gives up.
    if (program.warp >= Program::WARPS) {
        lower_registers<CONSUMERS == 2 ? 24 : 32>();
        if (program.warp == Program::WARPS) program.produce(cache);
    } else {
        raise_registers<CONSUMERS == 2 ? 240 : 160>();
        program.consume();
    }
}
