//! The runtime by itself: no exporter makes these models.

mod compact;
mod crafted;
mod exercise;
mod fixtures;
mod mutations;
mod odd_values;
mod support;
mod threads;
mod version_2;
