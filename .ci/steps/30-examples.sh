# The README's first command reaches 80%.
cargo run --quiet --release -p bitgrad --example fashion_mnist | tail -n 1 |
    awk '{ print } /^packed test accuracy: [0-9.]+%$/ && $4 + 0 >= 80 { met = 1 } END { exit !met }'

# The training examples run with no arguments, and housing meets its target on the real census.
for example in custom_loop graph_vs_eager mixed_precision quicknet_flip_ratio housing; do
    cargo run --quiet --release -p bitgrad --example "$example"
done
census=../shared/data/housing.csv
if [[ -f $census ]]; then
    cargo run --quiet --release -p bitgrad --example housing -- --data "$census" | tail -n 1 |
        awk '{ print } /^validation mse: [0-9.]+$/ && $3 <= 0.45 { met = 1 } END { exit !met }'
fi

# A binary GRU, streamed frame by frame, tells made-up whistles apart, and real spoken digits.
streams() {
    cargo run --quiet --release -p bitgrad --example spoken_digits -- "$@" | tail -n 1 |
        awk '{ print } /^streamed test accuracy: [0-9.]+%$/ && $4 + 0 >= 98 { met = 1 } END { exit !met }'
}
streams
digits=../shared/data/spoken_digits
[[ ! -d $digits ]] || streams --data "$digits"

# Each stage of two_stage learns from the one before, in a few epochs on the bundled sample.
cargo run --quiet --release -p bitgrad --example two_stage -- \
    --teacher-epochs 2 --activation-epochs 1 --weight-epochs 1 --batch-size 64 | tail -n 1 |
    awk '{ print } /^packed test accuracy: [0-9.]+%$/ && $4 + 0 >= 70 { met = 1 } END { exit !met }'
