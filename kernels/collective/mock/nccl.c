// Stands in for libnccl.so.2 beside the mock driver, whose memory is the host's. It checks the
// arguments that it is given, and adds with MPI. A total lands only when its stream is waited for, and
// the terms must last until then. MOCK_NCCL says what goes wrong:
//
//   refuses  it cannot connect          fails   a sum never ends, and the communicator has an error
//   hangs    connecting never returns   stalls  a sum never ends, and nothing says so

#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6, SUM = 0, FLOAT32 = 7 };

typedef struct {
    char internal[128];
} UniqueId;

// Ranks other than 0 have it only if it has been sent to them.
static const UniqueId ID = {"mock id"};
static int sums, state;
static void *first_stream;

typedef struct {
    const void *own;
    void *total;
    size_t bytes;
    // The terms, and then the sums.
    char copies[];
} Sum;

static int it(const char *does) {
    const char *fault = getenv("MOCK_NCCL");
    return fault && !strcmp(fault, does);
}

// Calls a function of the mock driver that takes one pointer.
static int driver(const char *function, void *argument) {
    return ((int (*)(void *))dlsym(dlopen("libcuda.so", RTLD_LAZY), function))(argument);
}

static void land(void *argument) {
    Sum *sum = argument;
    if (memcmp(sum->own, sum->copies, sum->bytes)) abort();
    memcpy(sum->total, sum->copies + sum->bytes, sum->bytes);
    free(sum);
}

int ncclGetUniqueId(UniqueId *id) {
    *id = ID;
    return SUCCESS;
}

int ncclCommInitRank(void **communicator, int count, UniqueId id, int rank) {
    int world_count, world_rank, card, cards[count];
    MPI_Comm_size(MPI_COMM_WORLD, &world_count);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    if (it("refuses")) return INVALID_USAGE;
    if (count != world_count || rank != world_rank || memcmp(&id, &ID, sizeof id)) return INVALID_ARGUMENT;
    driver("mock_card_in_use", &card);
    MPI_Allgather(&card, 1, MPI_INT, cards, 1, MPI_INT, MPI_COMM_WORLD);
    // NCCL's guide says that two ranks on one card may hang.
    while (it("hangs") || cards[0] == cards[1]) pause();
    *communicator = &sums;
    return SUCCESS;
}

int ncclAllReduce(const void *own, void *total, size_t values, int type, int op, void *communicator, void *stream) {
    if (type != FLOAT32 || op != SUM || communicator != &sums || !stream) return INVALID_ARGUMENT;
    if (sums++ == 0) first_stream = stream, puts("the mock NCCL is adding");
    if (first_stream && stream != first_stream) first_stream = NULL, puts("the mock NCCL has a second stream");
    if (it("fails")) state = REMOTE_ERROR;
    if (it("fails") || it("stalls")) return driver("mock_stall", stream);
    if (driver("cuStreamSynchronize", stream)) return INVALID_USAGE;
    size_t bytes = values * sizeof(float);
    Sum *sum = malloc(sizeof(Sum) + 2 * bytes);
    *sum = (Sum){own, total, bytes};
    memcpy(sum->copies, own, bytes);
    if (MPI_Allreduce(own, sum->copies + bytes, (int)values, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD)) return INVALID_USAGE;
    int (*queue)(void *, void (*)(void *), void *) = dlsym(dlopen("libcuda.so", RTLD_LAZY), "cuLaunchHostFunc");
    return queue(stream, land, sum) ? INVALID_USAGE : SUCCESS;
}

int ncclCommGetAsyncError(void *communicator, int *error) {
    *error = state;
    return communicator == &sums ? SUCCESS : INVALID_ARGUMENT;
}

int ncclCommAbort(void *communicator) {
    fputs("the mock NCCL is aborted\n", stderr);
    return communicator == &sums ? SUCCESS : INVALID_ARGUMENT;
}

const char *ncclGetErrorString(int result) {
    return result == INVALID_USAGE ? "invalid usage" : result == REMOTE_ERROR ? "remote error" : "invalid argument";
}
