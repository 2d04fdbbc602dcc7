# The wheel: installed and tested outside the checkout, by itself and beside the real Keras.
need_python larq --requirement tests/fixtures/larq/requirements.txt
export CARGO_TARGET_DIR=$PWD/target PYTHONDONTWRITEBYTECODE=1
package=$PWD/bindings/python scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

(cd "$package" && cargo fmt --check && cargo clippy --quiet --locked --all-targets -- -D warnings)

cd "$scratch"
python3 -m venv fresh
pip=(fresh/bin/pip --quiet --disable-pip-version-check)
MATURIN_PEP517_ARGS="--profile dev" "${pip[@]}" wheel --no-deps "$package"
"${pip[@]}" install bitgrad-*-abi3-*.whl pytest mypy
fresh/bin/bitgrad --version
fresh/bin/python -m mypy.stubtest bitgrad._native
fresh/bin/pytest --quiet -p no:cacheprovider "$package/tests"

"${pip[@]}" install --target beside pytest
"${pip[@]}" install --target beside --no-deps bitgrad-*.whl
PYTHONPATH=beside TF_CPP_MIN_LOG_LEVEL=3 "$TOOLS/larq/bin/python" -m pytest --quiet -p no:cacheprovider -W ignore "$package/tests/with_keras.py"
