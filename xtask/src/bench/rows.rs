//! Everything that is measured.

use super::figures::Topic;
use super::peers::Peer;
use crate::Result;

pub struct Row {
    pub topic: Topic,
    pub title: String,
    /// Among rows of one title, which this is.
    pub variant: &'static str,
    /// What workers are asked: `KIND MODEL BATCH SIDE`.
    pub request: String,
    /// If not empty, bitgrad's figure is that of these rows of `bench-kernels`.
    pub kernels: String,
    /// Peers run with the first count.
    pub threads: &'static [usize],
    pub peers: &'static [Peer],
}

impl Row {
    fn new(topic: Topic, title: &str, request: &str, threads: &'static [usize]) -> Self {
        let (title, request) = (title.into(), request.into());
        Self { topic, title, variant: "", request, kernels: String::new(), threads, peers: &[] }
    }

    pub fn is_memory(&self) -> bool {
        self.request.starts_with("memory")
    }
}

pub fn models() -> Vec<Row> {
    use Peer::{Larq, Onnx, OpenVino, Torch};
    let row = |title, request, threads, peers| Row {
        peers,
        ..Row::new(Topic::Models, title, request, threads)
    };
    let mut rows = vec![
        row("QuickNet inference", "infer QuickNet 1 224", &[1, 2], &[Larq, Onnx, OpenVino]),
        row("Bi-Real Net inference", "infer BiRealNet 1 224", &[1, 2], &[Larq]),
        row("BinaryNet training, batch 64", "train BinaryNet 64 32", &[2, 1], &[Larq, Torch]),
        row("QuickNet training, batch 16", "train QuickNet 16 224", &[2, 1], &[Larq, Torch]),
        row(
            "MNIST tutorial training, batch 64",
            "train MnistTutorial 64 28",
            &[2, 1],
            &[Larq, Torch],
        ),
        row("QuickNet training memory, batch 64", "memory QuickNet 64 224", &[2], &[Torch]),
    ];
    for (title, kind, batch, threads) in [
        ("Growth of inference time, from batch 1", "infer", 1, &[1]),
        ("Growth of training time, from batch 4", "train", 4, &[2]),
        ("Growth of training memory, from batch 16", "memory", 16, &[2]),
    ] {
        for (variant, batch, side) in [
            ("Base", batch, 224),
            ("10x the batch", 10 * batch, 224),
            ("9.9x the pixels", batch, 704),
        ] {
            let request = format!("{kind} QuickNet {batch} {side}");
            rows.push(Row { variant, ..Row::new(Topic::Growth, title, &request, threads) });
        }
    }
    rows
}

/// QuickNet's four 3x3 convolutions, with bits in and out.
pub fn convolutions() -> Vec<Row> {
    let row = |(side, channels)| {
        let shape = format!("{side}x{side}x{channels}");
        let (title, request) = (format!("Convolution {shape}"), format!("conv - 1 {side}"));
        Row {
            kernels: format!("packed conv 1x{shape}"),
            peers: &[Peer::Larq, Peer::Onnx, Peer::OpenVino, Peer::Torch],
            ..Row::new(Topic::Convolutions, &title, &request, &[1])
        }
    };
    [(56, 64), (28, 128), (14, 256), (7, 512)].map(row).into()
}

/// The kernels that are held against the FMA peak.
pub fn peaks() -> Vec<Row> {
    let row = |(title, kernels): (&str, &str)| Row {
        kernels: kernels.into(),
        ..Row::new(Topic::Peaks, title, "", &[1])
    };
    [
        ("Packed convolution, bits in and out", "packed conv"),
        ("Its input gradient, batch 16", "float-binary input gradient"),
        ("Its weight gradient, batch 16", "float-binary weight gradient"),
        ("f32 convolution", "float conv 1x"),
        ("f32 matmul, 1024 cubed", "float matmul"),
    ]
    .map(row)
    .into()
}

/// The rows whose title or request contains the filter.
pub fn matching(mut rows: Vec<Row>, filter: Option<&str>) -> Result<Vec<Row>> {
    let filter = filter.unwrap_or_default();
    let mut titles: Vec<String> = rows.iter().map(|row| row.title.clone()).collect();
    rows.retain(|row| row.title.contains(filter) || row.request.contains(filter));
    titles.dedup();
    if rows.is_empty() {
        return Err(
            format!("no row contains {filter:?}. The rows are:\n{}", titles.join("\n")).into()
        );
    }
    Ok(rows)
}
