// Classifies the fixture's images on QEMU's Cortex-M4, with the weights in flash and no C library.

#define BITGRAD_BARE_METAL
#include <bitgrad.h>

__asm__(
    ".section .rodata\n.balign 4\n"
    "model_start: .incbin \"fashion.bnn\"\nmodel_end:\n"
    "images_start: .incbin \"fashion.images\"\nimages_end:\n.text");
extern const uint8_t model_start[], model_end[], images_start[], images_end[];

static uint8_t arena[48 << 10];

// Semihosting: the debugger, or QEMU, does the work.
static void host(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

static void print(const char *text) { host(0x04, text); }

static void print_number(unsigned number) {
    if (number > 9) print_number(number / 10);
    print((char[]){(char)('0' + number % 10), 0});
}

static void leave(bool has_succeeded) {
    for (;;) host(0x18, (const void *)(has_succeeded ? 0x20026 : 0x20023));
}

void abort(void) { leave(false); }

// Inlined, it could save floating-point registers before their unit is on.
__attribute__((noinline)) static bitgrad_status classify(bitgrad_error *error) {
    bitgrad_model *model;
    bitgrad_runner *runner;
    bitgrad_status status;
    if ((status = bitgrad_set_arena(arena, sizeof arena, error))) return status;
    if ((status = bitgrad_model_from_static(model_start, model_end - model_start, NULL, &model, error))) return status;
    if ((status = bitgrad_runner_new_compact(model, 1, &runner, error))) return status;
    for (const uint8_t *image = images_start; image < images_end; image += 28 * 28) {
        float probabilities[10];
        int32_t label;
        const bitgrad_input input = {BITGRAD_U8, image, 28 * 28};
        const bitgrad_output outputs[] = {{BITGRAD_I32, &label, 1}, {BITGRAD_F32, probabilities, 10}};
        if ((status = bitgrad_runner_run(runner, &input, 1, outputs, 2, error))) return status;
        print_number(label);
        for (int i = 0; i < 10; i++) {
            print(i ? ", " : " [");
            print_number(probabilities[i] * 1e6f);
            print("e-6");
        }
        print("]\n");
    }
    return BITGRAD_OK;
}

extern uint32_t stack_top[], data_in_flash[], data_start[], data_end[], bss_end[];

void reset(void) {
    // Turns the floating-point unit on.
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
    __asm__ volatile("dsb\nisb");
    for (volatile uint32_t *word = data_start; word < bss_end; word++) {
        *word = word < data_end ? data_in_flash[word - data_start] : 0;
    }
    bitgrad_error error;
    bitgrad_status status = classify(&error);
    print(error.message);
    leave(status == BITGRAD_OK);
}

// The stack, and what runs at reset and at the two faults that cannot be masked.
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, reset, abort, abort};
