# Imports files that the real converters make now, and other people's where they are at hand.
agree() {
    BITGRAD_TFLITE_CASES=$(realpath "$1") cargo test --workspace --test suite tflite::cases -- --ignored
}

if [[ -d ../shared/imports ]]; then
    agree ../shared/imports
    agree ../shared/imports/published
    quicknet=../shared/imports/published/quicknet_imagenet
    cargo build --quiet --workspace --bins
    is_class() {
        target/debug/bitgrad run $quicknet/model.tflite "${@:2}" | awk -F, -v class="$1" '
            { print "class", class, "has", share = $(class + 1) } END { exit !(share > 0.5) }'
    }
    # A tusker after Pillow's resizing, which made the recorded input. After Larq Zoo's own
    # `preprocess_input`, Larq Compute Engine calls it an African elephant, with 0.73.
    is_class 101 $quicknet/input.npy
    is_class 386 $quicknet/elephant.jpg --pixels imagenet
fi

need_python lce --requirement tests/fixtures/tflite/requirements.txt
cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
make_cases=("$TOOLS/lce/bin/python" -B tests/fixtures/tflite/make_cases.py "$cases" --seed 1)
"${make_cases[@]}" --set zoo --models QuickNetSmall XNORNet
"${make_cases[@]}" --set applications --models MobileNetV2 --converters int8_ports
agree "$cases"
