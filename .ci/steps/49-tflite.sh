# Imports files that the real converters make now, and other people's where they are at hand.
agree() {
    BITGRAD_TFLITE_CASES=$(realpath "$1") cargo test --workspace --test suite tflite::cases -- --ignored
}

if [[ -d ../shared/imports ]]; then
    agree ../shared/imports
    agree ../shared/imports/published
    quicknet=../shared/imports/published/quicknet_imagenet
    cargo build --quiet --workspace --bins
    # Classes 101 and 386 are the tusker and the African elephant. Which leads depends on the resizing:
    # the first in the recorded input, which was antialiased, and the second with Larq Zoo's own.
    target/debug/bitgrad run $quicknet/model.tflite $quicknet/elephant.jpg --pixels imagenet |
        awk -F, '{ print "tusker:", $102, "African elephant:", $387; both = $102 + $387 } END { exit !(both > 0.95) }'
fi

need_python lce --requirement tests/fixtures/tflite/requirements.txt
cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
make_cases=("$TOOLS/lce/bin/python" -B tests/fixtures/tflite/make_cases.py "$cases" --seed 1)
"${make_cases[@]}" --set zoo --models QuickNetSmall XNORNet
"${make_cases[@]}" --set applications --models MobileNetV2 --converters int8_ports
agree "$cases"
