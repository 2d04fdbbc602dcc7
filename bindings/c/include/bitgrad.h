// bitgrad's runtime: loads a packed .bnn model, and runs it.
//
// Errors.  Every call that can fail returns a status, and leaves a message in `error` unless that is null. A null or wrongly
//          sized argument is such a failure. A call that makes an object leaves null in its place if it fails.
// Threads. Any number of threads may use one model at once. A runner takes one thread at a time, so make one for each.
//          Nothing may be freed while a call uses it. Where there is no operating system, only one thread or interrupt at a
//          time may be in the library.
// Bare metal. Define BITGRAD_BARE_METAL for the library that is built without an operating system. It calls `abort` if its
//          memory runs out in a small allocation, and needs nothing else of the C library.

#ifndef BITGRAD_H
#define BITGRAD_H

// Generated from bindings/c/src. Do not edit.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(BITGRAD_BARE_METAL)
#define BITGRAD_HOSTED
#endif

// The most axes that one sample can have.
#define BITGRAD_MAX_RANK 7

// The room for an error's message, with its terminating zero.
#define BITGRAD_MESSAGE_SIZE 512

// What a call returns. Later releases may add values.
typedef enum bitgrad_status {
  // The call has succeeded.
  BITGRAD_OK = 0,
  // An argument is null, or makes no sense.
  BITGRAD_ERROR_USAGE = 1,
  // A size or a count does not fit the model.
  BITGRAD_ERROR_SHAPE = 2,
  // A buffer has another type than the model's.
  BITGRAD_ERROR_DTYPE = 3,
  // A model or a saved state is damaged, of a newer format, or past a limit.
  BITGRAD_ERROR_FORMAT = 4,
  // A file cannot be read.
  BITGRAD_ERROR_IO = 5,
  // There is not enough memory.
  BITGRAD_ERROR_OUT_OF_MEMORY = 6,
  // An index or a token is out of range, or a cache is full.
  BITGRAD_ERROR_OUT_OF_RANGE = 7,
  // A NaN has reached a sign, which would hide it.
  BITGRAD_ERROR_NON_FINITE = 8,
  // This build of the library cannot run the model.
  BITGRAD_ERROR_UNSUPPORTED = 9,
  // A fault in bitgrad itself. Free the runner, if the call had one.
  BITGRAD_ERROR_INTERNAL = 10,
} bitgrad_status;

// A loaded model. It never changes, so any number of threads may use it at once.
typedef struct bitgrad_model bitgrad_model;

// A model with the memory to run one batch, and with its state if it has any. Only one thread at a
// time may use a runner, but it need not always be the same one.
typedef struct bitgrad_runner bitgrad_runner;

// Where a call leaves its message, if it is given one.
typedef struct bitgrad_error {
  // UTF-8 that ends in a zero, and is cut if it is too long. It is empty after a success.
  char message[BITGRAD_MESSAGE_SIZE];
} bitgrad_error;

// Bounds on what loading and running a model may take. Lower them for files from strangers.
// A field that is 0 has its default.
typedef struct bitgrad_limits {
  // The bytes of the file.
  uint64_t max_file_bytes;
  // The length of each list in it.
  uint64_t max_ops;
  // The bytes for loading, and those of a runner for each sample.
  uint64_t max_memory;
  // Multiply-accumulates and elements, for each sample.
  uint64_t max_work;
} bitgrad_limits;

// A size for an open axis.
typedef struct bitgrad_axis_size {
  // The axis, as in `bitgrad_port.axis_names`.
  const char *name;
  // Its size.
  size_t size;
} bitgrad_axis_size;

// The type of a buffer's elements: one of the four that follow.
typedef int32_t bitgrad_dtype;

// One input or output.
typedef struct bitgrad_port {
  // Its name.
  const char *name;
  // The type of its elements.
  bitgrad_dtype dtype;
  // The number of axes of one sample, so without the batch's.
  size_t rank;
  // The size of each. One that follows an open axis is 0 until that has a size.
  size_t shape[BITGRAD_MAX_RANK];
  // For each, the name of the open axis that it is, or null.
  const char *axis_names[BITGRAD_MAX_RANK];
  // The number of elements in one sample.
  size_t size;
} bitgrad_port;

// A key and a value that were stored at export.
typedef struct bitgrad_metadata {
  // The key.
  const char *key;
  // The value, with a zero behind it.
  const char *value;
  // The value's bytes, without that zero.
  size_t value_size;
} bitgrad_metadata;

// What there is to know of a model. Its pointers last until the model is freed.
typedef struct bitgrad_description {
  // What it takes.
  const struct bitgrad_port *inputs;
  // How many.
  size_t input_count;
  // What it gives.
  const struct bitgrad_port *outputs;
  // How many.
  size_t output_count;
  // What was stored at export, such as class names.
  const struct bitgrad_metadata *metadata;
  // How many.
  size_t metadata_count;
  // The only batch size that it runs at, or 0 for any.
  size_t fixed_batch_size;
  // Whether each run goes on where the last one ended.
  bool has_state;
} bitgrad_description;

// One input for a whole batch, in row-major order.
typedef struct bitgrad_input {
  // The type of its elements.
  bitgrad_dtype dtype;
  // The elements.
  const void *data;
  // Their number: the batch size times the port's `size`.
  size_t count;
} bitgrad_input;

// Room for one output of a whole batch. It may overlap an input.
typedef struct bitgrad_output {
  // The type of its elements.
  bitgrad_dtype dtype;
  // Where they go.
  void *data;
  // Their number: the batch size times the port's `size`.
  size_t count;
} bitgrad_output;

// `float`.
#define BITGRAD_F32 1

// `uint8_t`.
#define BITGRAD_U8 2

// `int32_t`.
#define BITGRAD_I32 3

// `int8_t`.
#define BITGRAD_I8 4

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

#if defined(BITGRAD_BARE_METAL)
// Gives the library all the memory that it will use, for good. Call this or `bitgrad_set_allocator`
// once, before anything else.
enum bitgrad_status bitgrad_set_arena(void *arena, size_t size, struct bitgrad_error *error);
#endif

#if defined(BITGRAD_BARE_METAL)
// Has the library take its memory from two functions, such as `aligned_alloc` and `free`.
enum bitgrad_status bitgrad_set_allocator(void *(*allocate)(size_t alignment, size_t size),
                                          void (*release)(void *block),
                                          struct bitgrad_error *error);
#endif

#if defined(BITGRAD_HOSTED)
// Loads a `.bnn` file, whose path is UTF-8. `limits` may be null.
enum bitgrad_status bitgrad_model_load(const char *path,
                                       const struct bitgrad_limits *limits,
                                       struct bitgrad_model **model,
                                       struct bitgrad_error *error);
#endif

// Loads a copy of a `.bnn` file's bytes. `limits` may be null.
enum bitgrad_status bitgrad_model_from_bytes(const void *bytes,
                                             size_t size,
                                             const struct bitgrad_limits *limits,
                                             struct bitgrad_model **model,
                                             struct bitgrad_error *error);

// Loads a model without copying it, as from flash. The bytes must stay as they are until the model,
// and all that was made from it, is freed. If they start on a multiple of 4, the weights are read in place.
enum bitgrad_status bitgrad_model_from_static(const void *bytes,
                                              size_t size,
                                              const struct bitgrad_limits *limits,
                                              struct bitgrad_model **model,
                                              struct bitgrad_error *error);

// Makes the same model with a size for each open axis, from which runners can be made. The two share
// their weights, and may be freed in any order.
enum bitgrad_status bitgrad_model_with_sizes(const struct bitgrad_model *model,
                                             const struct bitgrad_axis_size *sizes,
                                             size_t count,
                                             struct bitgrad_model **sized,
                                             struct bitgrad_error *error);

// Lists a model's inputs, outputs and metadata.
enum bitgrad_status bitgrad_model_describe(const struct bitgrad_model *model,
                                           struct bitgrad_description *description,
                                           struct bitgrad_error *error);

// Frees a model, which may be null. Its runners go on working.
void bitgrad_model_free(struct bitgrad_model *model);

// Makes a runner for batches of this size, which runs on the calling thread. All runners of a
// model share its prepared weights.
enum bitgrad_status bitgrad_runner_new(const struct bitgrad_model *model,
                                       size_t batch_size,
                                       struct bitgrad_runner **runner,
                                       struct bitgrad_error *error);

// Makes a runner for a microcontroller. It is slower, but reads the weights where they lie.
enum bitgrad_status bitgrad_runner_new_compact(const struct bitgrad_model *model,
                                               size_t batch_size,
                                               struct bitgrad_runner **runner,
                                               struct bitgrad_error *error);

#if defined(BITGRAD_HOSTED)
// Makes a runner that uses up to this many threads. They are the library's own, one for each core,
// and last until the process ends, so do not unload the library or use it after `fork`.
enum bitgrad_status bitgrad_runner_new_parallel(const struct bitgrad_model *model,
                                                size_t batch_size,
                                                size_t threads,
                                                struct bitgrad_runner **runner,
                                                struct bitgrad_error *error);
#endif

// Runs one batch. There is a buffer for each input and output, in the order of the description.
// It allocates nothing. If it fails, the outputs and the state are as they were.
enum bitgrad_status bitgrad_runner_run(struct bitgrad_runner *runner,
                                       const struct bitgrad_input *inputs,
                                       size_t input_count,
                                       const struct bitgrad_output *outputs,
                                       size_t output_count,
                                       struct bitgrad_error *error);

// Begins a new stream: each state has its initial value again, and each cache is empty.
enum bitgrad_status bitgrad_runner_reset(struct bitgrad_runner *runner, struct bitgrad_error *error);

// Copies the state into `bytes`, and its size into `size`. With null for `bytes`, it gives only the
// size, which grows as a cache fills.
enum bitgrad_status bitgrad_runner_save_state(const struct bitgrad_runner *runner,
                                              void *bytes,
                                              size_t capacity,
                                              size_t *size,
                                              struct bitgrad_error *error);

// Goes on from a state that a runner of this model and batch size has saved, on any machine.
enum bitgrad_status bitgrad_runner_restore_state(struct bitgrad_runner *runner,
                                                 const void *bytes,
                                                 size_t size,
                                                 struct bitgrad_error *error);

// Trades the states of two runners of one model, and copies nothing. So a stream can go on in chunks
// of another length.
enum bitgrad_status bitgrad_runner_swap_state(struct bitgrad_runner *runner,
                                              struct bitgrad_runner *other,
                                              struct bitgrad_error *error);

// Frees a runner, which may be null.
void bitgrad_runner_free(struct bitgrad_runner *runner);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BITGRAD_H */
