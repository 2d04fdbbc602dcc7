# Imports models that the real Larq makes now, and other people's where they are at hand.
agree() {
    BITGRAD_LARQ_CASES=$(realpath "$1") cargo test --workspace --test suite keras::cases -- --ignored
}

[[ ! -d ../shared/larq/users ]] || agree ../shared/larq/users

cases=$(mktemp -d)
trap 'rm -rf "$cases"' EXIT
if [[ -d ../shared/imports ]]; then
    for name in custom_constraint depthwise_conv1d keras_2_12 keras_2_13 multi_head_attention \
        nested_adds_last_axis savedmodel tf_shape_batch weights_and_json; do
        ln -s "$(realpath ../shared/imports/$name)" "$cases"
    done
fi

need_python larq --requirement tests/fixtures/larq/requirements.txt
"$TOOLS/larq/bin/python" -B tests/fixtures/larq/make_cases.py "$cases" --seed 1 --set zoo
"$TOOLS/larq/bin/python" -B tests/fixtures/larq/make_cases.py "$cases" --seed 1 --set keras --forms traced json \
    --only shared_layers fitted_shapes
agree "$cases"
