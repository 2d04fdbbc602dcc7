// Every function of the header, with good arguments and bad ones. It is C99 and C++, and runs in the folder of the fixtures.

#include <bitgrad.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bitgrad_error error;
static int checks;

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            fprintf(stderr, "line %d: %s; the last message: %s\n", __LINE__, #condition, error.message); \
            exit(1);                                                                          \
        }                                                                                     \
        checks++;                                                                             \
    } while (0)
#define OK(call) CHECK((call) == BITGRAD_OK && !error.message[0])
#define FAILS(call, status, text) CHECK((call) == BITGRAD_ERROR_##status && strstr(error.message, text))

enum { PIXELS = 28 * 28, IMAGES = 16 };

static char *contents(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    char *bytes = (char *)malloc(1 << 20);
    CHECK(file && bytes);
    *size = fread(bytes, 1, 1 << 20, file);
    fclose(file);
    return bytes;
}

static void loading(void) {
    bitgrad_model *model = (bitgrad_model *)&error;
    FAILS(bitgrad_model_load("none.bnn", NULL, &model, &error), IO, "none.bnn");
    CHECK(!model);
    FAILS(bitgrad_model_load("fashion.json", NULL, &model, &error), FORMAT, "fashion.json");
    FAILS(bitgrad_model_load(NULL, NULL, &model, &error), USAGE, "`path` is null");
    FAILS(bitgrad_model_load("\xff", NULL, &model, &error), USAGE, "UTF-8");
    FAILS(bitgrad_model_load("fashion.bnn", NULL, NULL, &error), USAGE, "`model` is null");
    CHECK(bitgrad_model_load(NULL, NULL, NULL, NULL) == BITGRAD_ERROR_USAGE);
    const bitgrad_limits limits = {100, 0, 0, 0};
    FAILS(bitgrad_model_load("fashion.bnn", &limits, &model, &error), FORMAT, "max_file_bytes");

    // A long message is cut between two characters.
    char path[801] = {0};
    for (int i = 0; i < 800; i += 2) memcpy(path + i, "\xc3\xa9", 2);
    FAILS(bitgrad_model_load(path, NULL, &model, &error), IO, "\xc3\xa9");
    CHECK(strlen(error.message) == BITGRAD_MESSAGE_SIZE - 2);

    size_t size;
    char *bytes = contents("fashion.bnn", &size);
    FAILS(bitgrad_model_from_bytes(NULL, size, NULL, &model, &error), USAGE, "`bytes` is null");
    FAILS(bitgrad_model_from_bytes(bytes, (size_t)-1, NULL, &model, &error), USAGE, "cannot have");
    FAILS(bitgrad_model_from_bytes(bytes, size - 1, NULL, &model, &error), FORMAT, "");
    OK(bitgrad_model_from_static(bytes, size, NULL, &model, &error));
    bitgrad_model_free(model);
    OK(bitgrad_model_from_bytes(bytes, size, NULL, &model, &error));
    free(bytes);

    bitgrad_description description;
    FAILS(bitgrad_model_describe(NULL, &description, &error), USAGE, "`model` is null");
    FAILS(bitgrad_model_describe(model, NULL, &error), USAGE, "`description` is null");
    OK(bitgrad_model_describe(model, &description, &error));
    CHECK(description.input_count == 1 && description.output_count == 2 && !description.has_state);
    const bitgrad_port *image = description.inputs;
    CHECK(!strcmp(image->name, "image") && image->dtype == BITGRAD_U8 && image->size == PIXELS);
    CHECK(image->rank == 3 && image->shape[0] == 28 && image->shape[2] == 1 && !image->axis_names[0]);
    CHECK(!strcmp(description.outputs->name, "class") && description.outputs->dtype == BITGRAD_I32);
    CHECK(description.metadata_count == 1 && !strcmp(description.metadata->key, "classes"));
    CHECK(strlen(description.metadata->value) == description.metadata->value_size);
    bitgrad_model_free(model);
    bitgrad_model_free(NULL);
}

typedef struct {
    bitgrad_runner *runner;
    const char *images;
    float probabilities[IMAGES * 10];
    int32_t labels[IMAGES];
    bitgrad_status status;
} Job;

static void *classify(void *argument) {
    Job *job = (Job *)argument;
    const bitgrad_input input = {BITGRAD_U8, job->images, IMAGES * PIXELS};
    const bitgrad_output outputs[] = {{BITGRAD_I32, job->labels, IMAGES}, {BITGRAD_F32, job->probabilities, IMAGES * 10}};
    job->status = bitgrad_runner_run(job->runner, &input, 1, outputs, 2, NULL);
    return NULL;
}

static void running(void) {
    size_t size;
    char *images = contents("fashion.images", &size);
    bitgrad_model *model;
    bitgrad_runner *runner;
    OK(bitgrad_model_load("fashion.bnn", NULL, &model, &error));
    FAILS(bitgrad_runner_new(NULL, 1, &runner, &error), USAGE, "`model` is null");
    FAILS(bitgrad_runner_new(model, 1, NULL, &error), USAGE, "`runner` is null");
    FAILS(bitgrad_runner_new(model, 0, &runner, &error), SHAPE, "batch size");
    FAILS(bitgrad_runner_new(model, (size_t)-1, &runner, &error), OUT_OF_MEMORY, "too large");

    // Each kind of runner, at once, and after their model has been freed.
    Job jobs[3];
    pthread_t threads[3];
    OK(bitgrad_runner_new(model, IMAGES, &jobs[0].runner, &error));
    OK(bitgrad_runner_new_compact(model, IMAGES, &jobs[1].runner, &error));
    OK(bitgrad_runner_new_parallel(model, IMAGES, 2, &jobs[2].runner, &error));
    OK(bitgrad_runner_new(model, 1, &runner, &error));
    bitgrad_model_free(model);
    for (int i = 0; i < 3; i++) jobs[i].images = images, pthread_create(&threads[i], NULL, classify, &jobs[i]);
    for (int i = 0; i < 3; i++) {
        pthread_join(threads[i], NULL);
        CHECK(jobs[i].status == BITGRAD_OK && !memcmp(jobs[i].labels, jobs[0].labels, sizeof jobs[0].labels));
        bitgrad_runner_free(jobs[i].runner);
    }

    float probabilities[11] = {0};
    int32_t label = -1;
    const bitgrad_input good = {BITGRAD_U8, images, PIXELS};
    bitgrad_output outputs[] = {{BITGRAD_I32, &label, 1}, {BITGRAD_F32, probabilities, 10}};
    const bitgrad_input small = {BITGRAD_U8, images, PIXELS - 1}, floats = {BITGRAD_F32, images, PIXELS};
    const bitgrad_input null = {BITGRAD_U8, NULL, PIXELS}, zeroed = {0, NULL, 0};
    FAILS(bitgrad_runner_run(NULL, &good, 1, outputs, 2, &error), USAGE, "`runner` is null");
    FAILS(bitgrad_runner_run(runner, NULL, 1, outputs, 2, &error), USAGE, "`inputs` is null");
    FAILS(bitgrad_runner_run(runner, &good, 1, NULL, 2, &error), USAGE, "`outputs` is null");
    FAILS(bitgrad_runner_run(runner, &good, 1, outputs, 1, &error), USAGE, "2 outputs");
    FAILS(bitgrad_runner_run(runner, &small, 1, outputs, 2, &error), SHAPE, "784 elements");
    FAILS(bitgrad_runner_run(runner, &floats, 1, outputs, 2, &error), DTYPE, "is u8, not f32");
    FAILS(bitgrad_runner_run(runner, &null, 1, outputs, 2, &error), USAGE, "`image` is null");
    FAILS(bitgrad_runner_run(runner, &zeroed, 1, outputs, 2, &error), USAGE, "no bitgrad_dtype");
    outputs[1].count = 9;
    FAILS(bitgrad_runner_run(runner, &good, 1, outputs, 2, &error), SHAPE, "10 elements");
    outputs[1].count = 10, outputs[1].data = (char *)probabilities + 1;
    FAILS(bitgrad_runner_run(runner, &good, 1, outputs, 2, &error), USAGE, "not aligned");
    CHECK(label == -1);
    outputs[1].data = probabilities;
    OK(bitgrad_runner_run(runner, &good, 1, outputs, 2, &error));
    CHECK(label == jobs[0].labels[0] && !memcmp(probabilities, jobs[0].probabilities, 10 * sizeof(float)));
    bitgrad_runner_free(runner);
    bitgrad_runner_free(NULL);
    free(images);
}

// Feeds `length` frames, and leaves how far the stream has come in `position`.
static bitgrad_status feed(bitgrad_runner *runner, const bitgrad_model *model, float value, int32_t *position) {
    float frames[8], room[6][32];
    bitgrad_description description;
    bitgrad_output outputs[6];
    OK(bitgrad_model_describe(model, &description, &error));
    for (int i = 0; i < 8; i++) frames[i] = value;
    for (int i = 0; i < 6; i++) {
        outputs[i].dtype = description.outputs[i].dtype;
        outputs[i].count = description.outputs[i].size;
        outputs[i].data = strcmp(description.outputs[i].name, "position") ? (void *)room[i] : position;
    }
    const bitgrad_input input = {BITGRAD_F32, frames, description.inputs->size};
    return bitgrad_runner_run(runner, &input, 1, outputs, 6, &error);
}

static void streaming(void) {
    bitgrad_model *open, *by_one, *by_two;
    bitgrad_runner *one, *two;
    bitgrad_description description;
    OK(bitgrad_model_load("stream.bnn", NULL, &open, &error));
    OK(bitgrad_model_describe(open, &description, &error));
    CHECK(description.has_state && !strcmp(description.inputs->axis_names[0], "length"));
    FAILS(bitgrad_runner_new(open, 1, &one, &error), USAGE, "length");
    const bitgrad_axis_size sizes[] = {{"length", 1}, {"length", 2}, {"width", 1}, {NULL, 1}};
    FAILS(bitgrad_model_with_sizes(open, sizes + 2, 1, &by_one, &error), USAGE, "width");
    FAILS(bitgrad_model_with_sizes(open, sizes + 3, 1, &by_one, &error), USAGE, "`name` is null");
    OK(bitgrad_model_with_sizes(open, sizes, 1, &by_one, &error));
    OK(bitgrad_model_with_sizes(open, sizes + 1, 1, &by_two, &error));
    bitgrad_model_free(open);
    OK(bitgrad_runner_new(by_one, 1, &one, &error));
    OK(bitgrad_runner_new(by_two, 1, &two, &error));

    int32_t start, position;
    OK(feed(two, by_two, 0.5f, &start));
    OK(bitgrad_runner_swap_state(one, two, &error));
    OK(bitgrad_runner_swap_state(one, one, &error));
    FAILS(bitgrad_runner_swap_state(one, NULL, &error), USAGE, "`other` is null");
    char state[4096];
    size_t size, asked;
    OK(bitgrad_runner_save_state(one, NULL, 0, &asked, &error));
    FAILS(bitgrad_runner_save_state(one, state, asked - 1, &size, &error), SHAPE, "bytes");
    OK(bitgrad_runner_save_state(one, state, sizeof state, &size, &error));
    CHECK(size == asked);

    // The cache holds seven frames.
    for (int frame = 2; frame < 7; frame++) {
        OK(feed(one, by_one, 0.5f, &position));
        CHECK(position == start + frame);
    }
    FAILS(feed(one, by_one, 0.5f, &position), OUT_OF_RANGE, "full");
    FAILS(bitgrad_runner_restore_state(one, state, size - 1, &error), FORMAT, "state");
    OK(bitgrad_runner_restore_state(one, state, size, &error));
    OK(feed(one, by_one, 0.5f, &position));
    CHECK(position == start + 2);
    FAILS(bitgrad_runner_reset(NULL, &error), USAGE, "`runner` is null");
    OK(bitgrad_runner_reset(one, &error));
    OK(feed(one, by_one, 0.5f, &position));
    CHECK(position == start);

    bitgrad_runner_free(one);
    bitgrad_runner_free(two);
    bitgrad_model_free(by_one);
    bitgrad_model_free(by_two);
}

int main(void) {
    loading();
    running();
    streaming();
    printf("passed %d checks\n", checks);
}
