// Classifies the fixture's images on QEMU's Cortex-M4, with the weights in flash and no C library.

#include "board.h"

static uint8_t arena[48 << 10];

bitgrad_status run(bitgrad_error *error) {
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
        print_result(label, probabilities);
    }
    return BITGRAD_OK;
}
