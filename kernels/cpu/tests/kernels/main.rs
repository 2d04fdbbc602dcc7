//! Every kernel against the reference, and the reference against arithmetic.

mod attention;
mod binary;
mod bit_planes;
mod codes;
mod direct;
mod float;
mod float_binary;
mod graphs;
mod integer;
mod known_values;
mod map;
mod movement;
mod pool;
mod reduce;
mod sort;
mod straight;
mod support;
