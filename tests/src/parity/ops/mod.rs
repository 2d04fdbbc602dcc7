//! The table of op cases. Expected values come from arithmetic, the standard library or PyTorch.

mod codes;
mod elementwise;
mod movement;
mod products;
mod recorded;
mod reductions;

pub use codes::products_of_codes;
pub use elementwise::elementwise;
pub use movement::movement;
pub use products::products;
pub use recorded::{Function, Record, functions, recorded, recorded_tensor};
pub use reductions::reductions;

use bitgrad::Tensor;

fn one_to_six() -> Tensor {
    Tensor::from([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
}
