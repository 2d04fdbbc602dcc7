//! Tests that span crates: one binary, one module per topic.

mod autodiff;
mod callbacks;
mod checkpoints;
mod conv_geometry;
mod device_runner;
mod distributed;
mod eager_fusion;
mod epoch_orders;
mod examples;
mod export;
mod failed_steps;
mod fit;
mod format_page;
mod good_guest;
mod half_gradients;
mod held_out;
mod hidden_nan;
mod integer_overflow;
#[cfg(unix)]
mod interrupted_saves;
mod keras;
mod known_faults;
mod linear_costs;
mod long_sums;
mod manual;
mod masked_logits;
mod norms;
mod optimizer_traces;
mod optimizers;
mod parity_checks;
mod parity_coverage;
mod parity_tables;
mod probabilities;
mod programs;
mod promotion;
#[cfg(unix)]
mod replaced_files;
mod replays;
mod saved_bytes;
mod shared_layers;
mod silent_mistakes;
mod steps;
mod tensors;
mod training_faults;
mod training_memory;
mod vars;
