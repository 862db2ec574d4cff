// The threads. Each starts on its own run of a job's tasks, and then takes from the others' runs.
//
// The caller works too, and waits only for helpers that are in the middle of a task. So a helper
// that is asleep, or has lost its core to another process, holds nothing up.

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

enum {
    MAX_THREADS = 256,
    WORTH_SHARING = 16384,
    STACK_BYTES = 8 << 20,
    READ_AHEAD_BYTES = 512 << 10
};
// Long enough to span the Python between two kernels, and the sampling between two steps.
static const long SPIN_NANOSECONDS = 500000;

// A number that threads can wait on.
typedef struct {
    atomic_long value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} ALIGNED Signal;

#define NEW_SIGNAL {0, 0, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}

static Signal phase = NEW_SIGNAL;   // odd while helpers may join the job
static Signal joined = NEW_SIGNAL;  // how many are in it
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;
static atomic_int threads = 1;
static int started = 1;
static struct {
    Task *task;
    const void *job;
    int threads;
} current;
static struct {
    atomic_long next;
    long end;
} ALIGNED runs[MAX_THREADS];

static struct {
    const char *_Atomic start;
    atomic_long bytes;
} ALIGNED expected;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

static void wake(Signal *signal) {
    if (!signal->sleepers) return;
    pthread_mutex_lock(&signal->lock);
    pthread_mutex_unlock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
}

static void wait_while(Signal *signal, long value) {
    for (long began = now(), waited = 0; waited < SPIN_NANOSECONDS; waited = now() - began) {
        if (signal->value != value) return;
        if (waited > SPIN_NANOSECONDS / 16) sched_yield();
    }
    pthread_mutex_lock(&signal->lock);
    signal->sleepers++;
    while (signal->value == value) pthread_cond_wait(&signal->changed, &signal->lock);
    signal->sleepers--;
    pthread_mutex_unlock(&signal->lock);
}

static void take_tasks(int thread) {
    for (int turn = 0; turn < current.threads; turn++) {
        int owner = (thread + turn) % current.threads;
        while (runs[owner].next < runs[owner].end) {
            long index = runs[owner].next++;
            if (index < runs[owner].end) current.task(current.job, index);
        }
    }
}

void expect_to_read(const void *start, long bytes) {
    expected.bytes = bytes;
    expected.start = start;
}

// While the caller is back in Python, a helper fetches the start of its share of the next job.
static void read_ahead(int thread, long next_phase) {
    static _Thread_local struct {
        const char *start;
        long done;
    } progress;
    const char *start = expected.start;
    const long share = expected.bytes / threads, end = least(share, READ_AHEAD_BYTES);
    if (start != progress.start) progress.start = start, progress.done = 0;
    for (; progress.done < end && phase.value < next_phase; progress.done += 64)
        __builtin_prefetch(start + share * thread + progress.done, 0, 2);
}

static void *help(void *argument) {
    int thread = (intptr_t)argument;
    for (;;) {
        long seen = phase.value;
        if (seen % 2) {
            joined.value++;
            if (phase.value == seen && thread < current.threads) take_tasks(thread);
            if (!--joined.value) wake(&joined);
            read_ahead(thread, seen + 2);
        }
        wait_while(&phase, seen);
    }
    return NULL;
}

void run_tasks(Task *task, const void *job, long count, long work) {
    if (threads == 1 || count <= 1 || work < WORTH_SHARING || pthread_mutex_trylock(&in_use)) {
        for (long index = 0; index < count; index++) task(job, index);
        return;
    }
    current.task = task, current.job = job, current.threads = least(threads, count);
    for (int thread = 0; thread < current.threads; thread++) {
        runs[thread].next = count * thread / current.threads;
        runs[thread].end = count * (thread + 1) / current.threads;
    }
    phase.value++;
    wake(&phase);
    take_tasks(0);
    phase.value++;
    for (long busy; (busy = joined.value);) wait_while(&joined, busy);
    pthread_mutex_unlock(&in_use);
}

int thread_count(void) { return threads; }

// Returns how many there are, which is fewer if the system refuses more.
int set_threads(int wanted) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_mutex_lock(&in_use);
    for (pthread_t id; started < least(wanted, MAX_THREADS); started++)
        if (pthread_create(&id, &attributes, help, (void *)(intptr_t)started)) break;
    threads = least(wanted, started);
    pthread_mutex_unlock(&in_use);
    pthread_attr_destroy(&attributes);
    return threads;
}

float *scratch(Use use, long count) {
    static _Thread_local struct {
        float *memory;
        long count;
    } held[USES];
    if (count > held[use].count) {
        free(held[use].memory);
        held[use].count = round_up(count, 16);
        if (!(held[use].memory = aligned_alloc(64, held[use].count * sizeof(float)))) {
            fputs("The CPU kernels ran out of memory.\n", stderr);
            abort();
        }
    }
    return held[use].memory;
}
