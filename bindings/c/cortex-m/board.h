// What a program needs on QEMU's Cortex-M4, in the place of a C library.

#define BITGRAD_BARE_METAL
#include <bitgrad.h>

// The fixture's model and images, in flash.
extern const uint8_t model_start[], model_end[], images_start[], images_end[];

void print(const char *text);
void print_result(int32_t label, const float probabilities[10]);
void abort(void);

// The program. Its message is printed, and its status ends QEMU.
bitgrad_status run(bitgrad_error *error);
