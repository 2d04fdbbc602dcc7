# TensorBoard reads what the callback writes. It comes with Larq's TensorFlow.
need_python larq --requirement tests/fixtures/larq/requirements.txt
BITGRAD_TENSORBOARD=$TOOLS/larq/bin/python cargo test --workspace --test suite tensorboard:: -- --ignored
