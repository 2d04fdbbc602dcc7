//! The import of ONNX and QONNX models.

mod arithmetic;
mod cases;
mod damage;
mod layouts;
mod made;
mod models;
mod node_tests;
mod published;
mod quantizers;
mod recorded;
mod ties;
mod training;
