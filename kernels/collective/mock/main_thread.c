// Preloaded, it says which thread finalizes MPI. The standard wants the one that initialized it.

#include <mpi.h>
#include <stdio.h>

int MPI_Finalize(void) {
    int is_main;
    MPI_Is_thread_main(&is_main);
    fprintf(stderr, "MPI ends on %s thread\n", is_main ? "its own" : "another");
    return PMPI_Finalize();
}
