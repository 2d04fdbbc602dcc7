// `bitgrad_set_allocator` on QEMU's Cortex-M4. It prints what `cortex-m/main.c` does.

#include "../cortex-m/board.h"

#define CHECK(condition)                                   \
    do {                                                   \
        if (!(condition)) print(#condition "\n"), abort(); \
    } while (0)

enum { PIXELS = 28 * 28, MOST_BLOCKS = 1024 };

static uint8_t pool[52 << 10] __attribute__((aligned(256)));

// The blocks in use, by their places in the pool.
static struct {
    uint16_t start, end;
} blocks[MOST_BLOCKS];
static size_t live, calls;

// Takes the first gap that fits, and holds the library to the rules of `aligned_alloc`.
static void *allocate(size_t alignment, size_t size) {
    CHECK(size > 0 && size % alignment == 0 && (alignment & (alignment - 1)) == 0 && live < MOST_BLOCKS);
    calls++;
    for (size_t at = 0; at <= live; at++) {
        size_t start = ((at ? blocks[at - 1].end : 0) + alignment - 1) & -alignment;
        size_t limit = at < live ? blocks[at].start : sizeof pool;
        if (start > limit || size > limit - start) continue;
        for (size_t later = live++; later > at; later--) blocks[later] = blocks[later - 1];
        blocks[at].start = start, blocks[at].end = start + size;
        // The library may not count on zeros.
        for (size_t i = 0; i < size; i++) pool[start + i] = 0xA5;
        return pool + start;
    }
    return NULL;
}

static void release(void *block) {
    size_t at = 0;
    while (at < live && pool + blocks[at].start != block) at++;
    CHECK(at < live);
    for (live--; at < live; at++) blocks[at] = blocks[at + 1];
}

bitgrad_status run(bitgrad_error *error) {
    bitgrad_model *model;
    bitgrad_runner *runner;
    const size_t size = model_end - model_start;
    CHECK(bitgrad_model_from_static(model_start, size, NULL, &model, error) == BITGRAD_ERROR_USAGE && !model);
    CHECK(bitgrad_set_allocator(NULL, release, error) == BITGRAD_ERROR_USAGE && error->message[0]);
    CHECK(bitgrad_set_allocator(allocate, NULL, NULL) == BITGRAD_ERROR_USAGE);
    CHECK(bitgrad_set_allocator(allocate, release, error) == BITGRAD_OK && !error->message[0]);
    CHECK(bitgrad_set_allocator(allocate, release, error) == BITGRAD_ERROR_USAGE);
    CHECK(bitgrad_set_arena(pool, sizeof pool, error) == BITGRAD_ERROR_USAGE);

    CHECK(bitgrad_model_from_static(model_start, size, NULL, &model, error) == BITGRAD_OK && live > 0);
    const size_t of_model = live;
    CHECK(bitgrad_runner_new_compact(model, 1000, &runner, error) == BITGRAD_ERROR_OUT_OF_MEMORY && !runner);
    CHECK(live == of_model);
    CHECK(bitgrad_runner_new_compact(model, 1, &runner, error) == BITGRAD_OK);

    const size_t before = calls;
    for (const uint8_t *image = images_start; image < images_end; image += PIXELS) {
        float probabilities[10];
        int32_t label;
        const bitgrad_input input = {BITGRAD_U8, image, PIXELS};
        const bitgrad_output outputs[] = {{BITGRAD_I32, &label, 1}, {BITGRAD_F32, probabilities, 10}};
        CHECK(bitgrad_runner_run(runner, &input, 1, outputs, 2, error) == BITGRAD_OK);
        print_result(label, probabilities);
    }
    CHECK(calls == before);

    bitgrad_runner_free(runner);
    bitgrad_model_free(model);
    CHECK(live == 0);
    return BITGRAD_OK;
}
