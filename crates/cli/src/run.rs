//! `bitgrad run`.

use std::io;
use std::num::NonZero;
use std::path::PathBuf;

use bitgrad::data::write_npy;
use bitgrad::runtime::{Model, Port};
use bitgrad::{DType, Device, Error, ErrorKind, Result, Tensor};
use bitgrad_data::save::{FileFormat, as_text};

use crate::batch::{KERAS_BATCH, within_budget};
use crate::engine::Engine;
use crate::files::check_output;
use crate::inputs::{Format, Source};
use crate::limits::LimitFlags;
use crate::model::{AnyModel, Unpacked, sized};
use crate::options::{Hardware, ImportFlags, misuse};

#[derive(clap::Args)]
pub struct Options {
    /// A .bnn file, or a model to import.
    model: PathBuf,
    /// For each of the model's inputs, in order: a .npy file, a CSV file, or images and folders
    /// of them.
    #[arg(required = true)]
    input: Vec<PathBuf>,
    /// The .npy file to write. Without it, prints one row of CSV for each sample.
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Keeps only this one of the model's outputs.
    #[arg(long, value_name = "NAME")]
    select: Option<String>,
    /// Starts the CSV with a header, and each image's row with its path.
    #[arg(long, conflicts_with = "output")]
    names: bool,
    /// How many samples run at once. The default is as many as fit in 256 MiB, from 1 to 32.
    #[arg(long, value_name = "N")]
    batch: Option<NonZero<usize>>,
    #[command(flatten)]
    import: ImportFlags,
    #[command(flatten)]
    hardware: Hardware,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    limits: LimitFlags,
}

pub fn run(options: &Options) -> Result<()> {
    let device = options.hardware.start()?;
    let sources = Source::all(&options.input)?;
    options.format.check(&sources)?;
    if let Some(output) = &options.output {
        let inputs = sources
            .iter()
            .flat_map(Source::files)
            .chain([&options.model])
            .chain(&options.import.weights);
        check_output(output, FileFormat::Npy, inputs.map(PathBuf::as_path))?;
    }
    let batch = options.batch.map_or(KERAS_BATCH, NonZero::get);
    let (model, unpacked) = open(options, &sources, device, batch)?;
    let kept = kept_outputs(options, &model)?;
    // A packed model refuses a --batch that is not its own.
    let batch = options.batch.map_or_else(|| within_budget(&model), |batch| Ok(batch.get()))?;
    let batches = Source::batches(&sources, &model, batch, &options.format)?;

    let (mut engine, mut done) = (Engine::new(model.clone(), device), 0);
    let results = batches.map(|inputs| {
        let inputs = inputs?;
        let rows = inputs[0].dim(0);
        if let Some(unpacked) = unpacked.as_ref().filter(|_| rows != batch) {
            engine = Engine::new(unpacked.pack(rows)?, device);
        }
        let outputs = engine.predict(&inputs).map_err(|error| match error.sample() {
            Some(row) => error.in_sample(done + row),
            None => error,
        })?;
        done += rows;
        Ok(kept.iter().map(|&position| outputs[position].clone()).collect::<Vec<_>>())
    });
    let ports: Vec<&Port> = kept.iter().map(|&position| &model.outputs()[position]).collect();
    match &options.output {
        Some(path) => {
            // With no samples, this alone gives the file its shape.
            let empty = Tensor::zeros([&[0], ports[0].shape()].concat()).cast(ports[0].dtype());
            write_npy(
                path,
                [Ok(empty)].into_iter().chain(results.map(|outputs| Ok(outputs?.swap_remove(0)))),
            )
            .map(drop)
        }
        None => print_csv(results, &ports, options.names.then(|| row_names(&sources))),
    }
}

/// An imported model comes back too if it packs for one batch size alone, since the last batch may be
/// smaller.
fn open(
    options: &Options,
    sources: &[Source],
    device: Device,
    batch: usize,
) -> Result<(Model, Option<Box<Unpacked>>)> {
    let (import, limits) = (&options.import, options.limits.get());
    let model = AnyModel::open_for(sources, &options.model, import, device, limits)?;
    Ok(match model {
        AnyModel::Packed(model) => (model, None),
        AnyModel::Unpacked(unpacked) => {
            let (model, unpacked) = unpacked.into_packed(batch)?;
            if unpacked.is_some() {
                eprintln!(
                    "note: this model's results depend on the batch, of up to {batch} samples; see --batch"
                );
            }
            (sized(model, sources)?, unpacked)
        }
    })
}

fn kept_outputs(options: &Options, model: &Model) -> Result<Vec<usize>> {
    let all = names(model.outputs());
    let is_kept =
        |&position: &usize| options.select.as_ref().is_none_or(|name| name == all[position]);
    let kept: Vec<usize> = (0..all.len()).filter(is_kept).collect();
    if kept.is_empty() || (kept.len() > 1 && options.output.is_some()) {
        return Err(misuse(format!("the model returns {all:?}; choose one with --select")));
    }
    Ok(kept)
}

fn names(ports: &[Port]) -> Vec<&str> {
    ports.iter().map(Port::name).collect()
}

fn row_names(sources: &[Source]) -> &[PathBuf] {
    if let [Source::Images(paths)] = sources { paths } else { &[] }
}

fn print_csv(
    results: impl Iterator<Item = Result<Vec<Tensor>>>,
    ports: &[&Port],
    row_names: Option<&[PathBuf]>,
) -> Result<()> {
    let mut out = csv::Writer::from_writer(io::stdout().lock());
    if let Some(paths) = row_names {
        let columns = ports.iter().flat_map(|port| {
            (0..port.size()).map(|index| as_text(&format!("{}_{index}", port.name())))
        });
        write_row(&mut out, paths.first().map(|_| "file".into()).into_iter().chain(columns))?;
    }
    let mut paths = row_names.unwrap_or(&[]).iter().map(|path| as_text(&path.to_string_lossy()));
    for outputs in results {
        let outputs = outputs?;
        let mut cells: Vec<_> = outputs.iter().map(cells).collect();
        for _ in 0..outputs[0].dim(0) {
            let values =
                cells.iter_mut().zip(ports).flat_map(|(cells, port)| cells.take(port.size()));
            write_row(&mut out, paths.next().into_iter().chain(values))?;
        }
    }
    Ok(out.flush()?)
}

fn write_row(
    out: &mut csv::Writer<impl io::Write>,
    cells: impl Iterator<Item = String>,
) -> Result<()> {
    out.write_record(cells).map_err(|error| match error.into_kind() {
        csv::ErrorKind::Io(error) => Error::from(error),
        other => Error::new(ErrorKind::Io, format!("{other:?}")),
    })
}

/// The shortest text that reads back as the same number. All at once would take 14 times the memory.
fn cells(tensor: &Tensor) -> Box<dyn Iterator<Item = String>> {
    match tensor.dtype() {
        DType::F32 => {
            Box::new(tensor.to_vec::<f32>().into_iter().map(|value| format!("{value:?}")))
        }
        _ => Box::new(tensor.to_vec::<i32>().into_iter().map(|value| value.to_string())),
    }
}
