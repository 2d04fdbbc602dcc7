//! The fixtures, models written by hand, and a cap on time and memory.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, panic, thread};

use bitgrad_cpu::Cpu;
use bitgrad_ir::DType;
use bitgrad_runtime::internal::{Constant, Description, Encoding, Input, Layer, Node, Size, write};

/// `write_version_1.py` and `write_version_2.py` wrote these, and `read_bnn.py` their results.
pub const WRITTEN_FROM_THE_PAGE: [&str; 12] = [
    "asserts",
    "codes",
    "elementwise",
    "encodings",
    "fixed",
    "movement",
    "open_sizes",
    "packed",
    "pools",
    "products",
    "rows",
    "stream",
];

pub fn fixture(file: &str) -> Vec<u8> {
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models");
    fs::read(folder.join(file)).unwrap()
}

/// Every instruction set that is present, and the compact kernels.
pub fn cpus() -> impl Iterator<Item = Cpu> {
    Cpu::all().chain([Cpu::best().compact()])
}

/// Fails if `work` holds more than `bytes` at once, needs more than 256 KiB of stack, or hangs.
pub fn capped<T: Send + 'static>(bytes: u64, work: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    let worker = thread::Builder::new().stack_size(256 << 10).spawn(move || {
        let mut result = None;
        let peak = allocation_counter::measure(|| result = Some(work())).bytes_max;
        sender.send((result.unwrap(), peak))
    });
    let worker = worker.unwrap();
    match receiver.recv_timeout(Duration::from_secs(120)) {
        Ok((result, peak)) => {
            assert!(peak <= bytes, "it held {peak} bytes, and the cap is {bytes}");
            result
        }
        Err(RecvTimeoutError::Timeout) => panic!("it hangs"),
        Err(RecvTimeoutError::Disconnected) => panic::resume_unwind(worker.join().unwrap_err()),
    }
}

pub mod tag {
    pub const BROADCAST: usize = 0;
    pub const CAST: usize = 2;
    pub const UNARY: usize = 4;
    pub const BINARY: usize = 5;
    pub const REDUCE: usize = 6;
    pub const GATHER: usize = 7;
    pub const RESHAPE: usize = 9;
    pub const SLICE: usize = 11;
    pub const CONV: usize = 15;
    pub const POOL: usize = 17;
}

/// The batch size, as an attribute.
pub const BATCH: usize = usize::MAX;

/// A model with one `f32` input, which is value 0. Constants come before ops.
#[derive(Clone)]
pub struct Draft {
    pub description: Description,
    pub data: Vec<u8>,
}

impl Draft {
    pub fn new(sample: &[usize]) -> Self {
        let shape = sample.iter().copied().map(Size::Fixed).collect();
        let inputs = vec![Input { name: "x".into(), dtype: DType::F32, shape }];
        let (layers, outputs) = (vec![Layer::default()], vec![("y".into(), 0)]);
        Self {
            description: Description { inputs, layers, outputs, ..Description::default() },
            data: vec![],
        }
    }

    pub fn constant(&mut self, dtype: DType, shape: &[usize], bytes: &[u8]) -> usize {
        let (encoding, offset) = (Encoding::Plain, self.data.len());
        self.description.constants.push(Constant { dtype, shape: shape.into(), encoding, offset });
        self.data.extend(bytes);
        self.data.resize(self.data.len().next_multiple_of(4), 0);
        self.description.constants.len()
    }

    pub fn floats(&mut self, shape: &[usize], values: &[f32]) -> usize {
        self.constant(DType::F32, shape, bytemuck::cast_slice(values))
    }

    /// Its result becomes the first output.
    pub fn op(&mut self, tag: usize, attributes: &[usize], operands: &[usize]) -> usize {
        let size = |&size| if size == BATCH { Size::BATCH } else { Size::Fixed(size) };
        let Description { nodes, constants, outputs, .. } = &mut self.description;
        nodes.push(Node {
            tag,
            attributes: attributes.iter().map(size).collect(),
            operands: operands.into(),
            layer: 0,
        });
        outputs[0].1 = constants.len() + nodes.len();
        outputs[0].1
    }

    pub fn file(&self) -> Vec<u8> {
        write(&self.description, &self.data)
    }
}
