// classify MODEL.bnn IMAGES: prints the class and the probabilities of each 28x28 image in a file of raw pixels.

#include <bitgrad.h>
#include <stdio.h>

int main(int argc, char **argv) {
    FILE *images = argc == 3 ? fopen(argv[2], "rb") : NULL;
    if (!images) return fputs("usage: classify MODEL.bnn IMAGES\n", stderr), 2;

    uint8_t image[28 * 28];
    float probabilities[10];
    int32_t label;
    const bitgrad_input input = {BITGRAD_U8, image, sizeof image};
    const bitgrad_output outputs[] = {{BITGRAD_I32, &label, 1}, {BITGRAD_F32, probabilities, 10}};

    bitgrad_model *model = NULL;
    bitgrad_runner *runner = NULL;
    bitgrad_error error;
    bitgrad_status status = bitgrad_model_load(argv[1], NULL, &model, &error);
    if (status == BITGRAD_OK) status = bitgrad_runner_new(model, 1, &runner, &error);
    while (status == BITGRAD_OK && fread(image, sizeof image, 1, images) == 1) {
        status = bitgrad_runner_run(runner, &input, 1, outputs, 2, &error);
        if (status != BITGRAD_OK) break;
        printf("%d ", (int)label);
        for (int i = 0; i < 10; i++) printf("%s%g", i ? ", " : "[", probabilities[i]);
        puts("]");
    }
    if (status != BITGRAD_OK) fprintf(stderr, "%s\n", error.message);

    bitgrad_runner_free(runner);
    bitgrad_model_free(model);
    fclose(images);
    return status != BITGRAD_OK;
}
