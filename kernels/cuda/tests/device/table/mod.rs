//! The op table. Each family of cases runs against the CPU's reference, and NVRTC compiles every
//! kernel that it needs. New sizes are cheap, but each new kernel costs five compilations.

mod attention;
mod integers;
mod maps;
mod movement;
pub mod products;
mod windows;

use bitgrad_ir::Shape;
use fastrand::Rng;

use crate::support::{Case, gpu};

/// Sums in `f32` against sums in `f64`, as a share of the largest result.
const SUM_TOLERANCE: f64 = 1e-5;

fn shape(dims: &[usize]) -> Shape {
    Shape::new(dims).unwrap()
}

type Family = fn(&mut Rng) -> Vec<Case>;

macro_rules! families {
    ($($module:ident::$family:ident),+ $(,)?) => {
        /// Each family's name and cases.
        pub const FAMILIES: &[(&str, Family)] = &[$((stringify!($family), $module::$family)),+];

        $(
            #[test]
            #[ignore = "needs a GPU or the emulator"]
            fn $family() {
                $module::$family(&mut Rng::with_seed(1)).iter().for_each(|case| case.check(gpu()));
            }
        )+
    };
}

families!(
    attention::attention,
    maps::instructions,
    maps::casts,
    maps::broadcasts,
    maps::column_sums,
    maps::reductions,
    maps::sorts,
    maps::random,
    movement::strided_copies,
    movement::pads_and_joins,
    movement::indexed,
    movement::long_scatters,
    movement::assertions,
    windows::pools,
    windows::matmuls,
    windows::convolutions,
    windows::epilogues,
    products::packed_geometries,
    products::packed_layers,
    products::tiled_geometries,
    products::tiled_layers,
    products::pipelines,
    products::stems,
    products::split_floats,
    products::depthwise,
    products::phases,
    integers::integer_geometries,
    integers::integer_matmuls,
    integers::integer_extremes,
    integers::integer_layers,
    integers::codes_by_floats,
);
