#include "board.h"

__asm__(
    ".globl model_start, model_end, images_start, images_end\n"
    ".section .rodata\n.balign 4\n"
    "model_start: .incbin \"fashion.bnn\"\nmodel_end:\n"
    "images_start: .incbin \"fashion.images\"\nimages_end:\n.text");

// Semihosting: the debugger, or QEMU, does the work.
static void host(int operation, const void *argument) {
    register int r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void print(const char *text) { host(0x04, text); }

static void print_number(unsigned number) {
    if (number > 9) print_number(number / 10);
    print((char[]){(char)('0' + number % 10), 0});
}

void print_result(int32_t label, const float probabilities[10]) {
    print_number(label);
    for (int i = 0; i < 10; i++) {
        print(i ? ", " : " [");
        print_number(probabilities[i] * 1e6f);
        print("e-6");
    }
    print("]\n");
}

static void leave(bool has_succeeded) {
    for (;;) host(0x18, (const void *)(has_succeeded ? 0x20026 : 0x20023));
}

void abort(void) { leave(false); }

extern uint32_t stack_top[], data_in_flash[], data_start[], data_end[], bss_end[];

void reset(void) {
    // Turns the floating-point unit on.
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
    __asm__ volatile("dsb\nisb");
    for (volatile uint32_t *word = data_start; word < bss_end; word++) {
        *word = word < data_end ? data_in_flash[word - data_start] : 0;
    }
    bitgrad_error error;
    bitgrad_status status = run(&error);
    print(error.message);
    leave(status == BITGRAD_OK);
}

// The stack, and what runs at reset and at the two faults that cannot be masked.
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, reset, abort, abort};
