//! The table of op cases. Expected values come from arithmetic, or from the standard library.

mod codes;
mod elementwise;
mod movement;
mod products;
mod reductions;

pub use codes::products_of_codes;
pub use elementwise::elementwise;
pub use movement::movement;
pub use products::products;
pub use reductions::reductions;

use bitgrad::Tensor;

fn one_to_six() -> Tensor {
    Tensor::from([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
}
