# Imports files that the real converters make now, and other people's where they are at hand.
agree() {
    BITGRAD_TFLITE_CASES=$(realpath "$1") cargo test --workspace --test suite tflite::cases -- --ignored
}

if [[ -d ../shared/imports ]]; then
    agree ../shared/imports
    agree ../shared/imports/published
    quicknet=../shared/imports/published/quicknet_imagenet
    cargo build --quiet --workspace --bins
    # Class 101 is the tusker.
    target/debug/bitgrad run $quicknet/model.tflite $quicknet/elephant.jpg --pixels imagenet |
        awk -F, '{ print "tusker:", $102; is_tusker = $102 > 0.5 } END { exit !is_tusker }'
fi

need_python lce --requirement tests/fixtures/tflite/requirements.txt
cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
make_cases=("$TOOLS/lce/bin/python" -B tests/fixtures/tflite/make_cases.py "$cases" --seed 1)
"${make_cases[@]}" --set zoo --models QuickNetSmall
"${make_cases[@]}" --set applications --models MobileNetV2 --converters int8_ports
agree "$cases"
