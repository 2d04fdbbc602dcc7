//! Reads the samples for one of a model's inputs, a batch at a time.

use std::path::{Path, PathBuf};

use bitgrad::data::{Csv, Data, Images, Npy};
use bitgrad::runtime::{Model, Port};
use bitgrad::{DType, Error, ErrorKind, Result, Tensor};
use bitgrad_data::internal::is_image;

use crate::files::{ending, first_bytes};
use crate::options::{misuse, with_flags};

pub type Stream = Box<dyn Iterator<Item = Result<Tensor>>>;

#[derive(clap::Args)]
pub struct Format {
    /// The CSV columns to read, in this order. The default is all.
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "CSV")]
    columns: Option<Vec<String>>,
    /// The character between cells, or `tab`. The default is to detect it.
    #[arg(long, value_name = "CHAR", value_parser = separator, help_heading = "CSV")]
    separator: Option<u8>,
    /// Takes the comma for the decimal mark, so that 1.234 is over a thousand.
    #[arg(long, conflicts_with = "decimal_point", help_heading = "CSV")]
    decimal_comma: bool,
    /// Takes the point for the decimal mark, so that 1,234 is over a thousand.
    #[arg(long, help_heading = "CSV")]
    decimal_point: bool,
    /// Takes the first row for the header, whatever it looks like.
    #[arg(long, conflicts_with = "headerless", help_heading = "CSV")]
    header: bool,
    /// Takes the first row for data, whatever it looks like.
    #[arg(long, conflicts_with = "columns", help_heading = "CSV")]
    headerless: bool,
    /// The range that the model expects pixels in. The default is raw.
    #[arg(long, value_enum, value_name = "RANGE", help_heading = "Images")]
    pixels: Option<Pixels>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Pixels {
    /// 0 to 255.
    Raw,
    /// 0 to 1.
    Unit,
    /// -1 to 1.
    Signed,
    /// The centre, resized and standardized as by Larq Zoo's `preprocess_input`.
    Imagenet,
}

/// Where one input's samples come from.
pub enum Source {
    Npy(PathBuf),
    Csv(PathBuf),
    Images(Vec<PathBuf>),
}

impl Source {
    /// One for each of a model's inputs. Neighbouring images and folders of them make one.
    pub fn all(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut sources = Vec::new();
        for path in paths {
            match (Self::of(path)?, sources.last_mut()) {
                (Self::Images(more), Some(Self::Images(images))) => images.extend(more),
                (source, _) => sources.push(source),
            }
        }
        Ok(sources)
    }

    fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Images::list(path).map(Self::Images);
        }
        Ok(match (&first_bytes(path)?[..], &*ending(path)) {
            ([0x93, b'N', b'U', b'M', ..], _) => Self::Npy(path.into()),
            _ if is_image(path)? => Self::Images(vec![path.into()]),
            (_, "npy" | "npz") => Self::Npy(path.into()),
            _ => Self::Csv(path.into()),
        })
    }

    /// All that it reads.
    pub fn files(&self) -> &[PathBuf] {
        match self {
            Self::Npy(path) | Self::Csv(path) => std::slice::from_ref(path),
            Self::Images(paths) => paths,
        }
    }

    /// Batches for a model, from one source for each of its inputs.
    pub fn batches(
        sources: &[Self],
        model: &Model,
        batch: usize,
        format: &Format,
    ) -> Result<impl Iterator<Item = Result<Vec<Tensor>>> + use<>> {
        let ports = model.inputs();
        if sources.len() != ports.len() {
            let names: Vec<_> = ports.iter().map(Port::name).collect();
            let count = sources.len();
            let message =
                format!("the model needs one input for each of {names:?}, but got {count}");
            return Err(misuse(message));
        }
        let streams = sources.iter().zip(ports).map(|(it, port)| it.stream(port, batch, format));
        Ok(zip(streams.collect::<Result<_>>()?))
    }

    /// Batches of the port's dtype and shape.
    pub fn stream(&self, port: &Port, batch: usize, format: &Format) -> Result<Stream> {
        let (dtype, shape) = (port.dtype(), port.shape().to_vec());
        let (path, stream): (_, Stream) = match self {
            Self::Npy(path) => (path, npy(path, port, batch)?),
            Self::Csv(path) => {
                let csv = format.csv(path);
                let csv = if dtype.is_float() { csv } else { csv.integers() };
                let rows = csv.batches(batch).map_err(with_flags)?;
                (path, Box::new(rows.map(|rows| rows.map_err(with_flags))))
            }
            Self::Images(paths) => (&paths[0], images(paths, port, batch, format.pixels)?),
        };
        let (path, port) = (path.clone(), port.clone());
        Ok(Box::new(stream.map(move |batch| {
            let batch = batch?;
            check_fits(&batch.shape()[1..], &port)
                .map_err(|error| error.context(path.display()))?;
            let cast = batch.cast(dtype);
            if !dtype.is_float()
                && cast.cast(batch.dtype()).not_equal(&batch).sum(..).item::<i32>() > 0
            {
                let message = format!(
                    "{}: the model takes {dtype}, which cannot hold all these values",
                    path.display()
                );
                return Err(Error::new(ErrorKind::DType, message));
            }
            Ok(cast.reshape([&[batch.dim(0)], &shape[..]].concat()))
        })))
    }
}

impl Format {
    /// Refuses an option that no input would use.
    pub fn check(&self, sources: &[Source]) -> Result<()> {
        let for_csv = self.columns.is_some()
            || self.separator.is_some()
            || self.decimal_comma
            || self.decimal_point
            || self.header
            || self.headerless;
        if for_csv && !sources.iter().any(|source| matches!(source, Source::Csv(_))) {
            return Err(misuse("CSV options were given, but no input is a CSV file"));
        }
        if self.pixels.is_some()
            && !sources.iter().any(|source| matches!(source, Source::Images(_)))
        {
            return Err(misuse("--pixels was given, but no input is an image"));
        }
        Ok(())
    }

    fn csv(&self, path: &Path) -> Csv {
        let csv = self.columns.iter().fold(Csv::new(path), Csv::columns);
        let csv = self.separator.into_iter().fold(csv, Csv::separator);
        let switches = [
            (self.decimal_comma, Csv::decimal_comma as fn(Csv) -> Csv),
            (self.decimal_point, Csv::decimal_point),
            (self.header, Csv::header),
            (self.headerless, Csv::headerless),
        ];
        switches.into_iter().filter(|(on, _)| *on).fold(csv, |csv, (_, switch)| switch(csv))
    }
}

fn separator(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        &[byte] => Ok(byte),
        _ => Err("expected one ASCII character, or `tab`"),
    }
}

/// One batch from each stream, until they all end together.
fn zip(mut streams: Vec<Stream>) -> impl Iterator<Item = Result<Vec<Tensor>>> {
    std::iter::from_fn(move || {
        let batches = streams.iter_mut().filter_map(Iterator::next).collect::<Result<Vec<_>>>();
        match batches {
            Ok(batches) if batches.is_empty() => None,
            Ok(batches)
                if batches.len() < streams.len()
                    || batches.iter().any(|batch| batch.dim(0) != batches[0].dim(0)) =>
            {
                Some(Err(Error::new(
                    ErrorKind::Shape,
                    "the inputs have different numbers of samples",
                )))
            }
            other => Some(other),
        }
    })
}

/// Axes of size 1 may be left out, and a sample may be one flat row. Any other order is refused.
fn check_fits(sample: &[usize], port: &Port) -> Result<()> {
    let squeezed =
        |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    if squeezed(sample) == squeezed(port.shape()) || sample == [port.size()] {
        return Ok(());
    }
    let message =
        format!("its samples have the shape {sample:?}, but the model takes {:?}", port.shape());
    Err(Error::new(ErrorKind::Shape, message))
}

fn npy(path: &Path, port: &Port, batch: usize) -> Result<Stream> {
    let file = Npy::open(path)?.with_dtype(port.dtype())?;
    let as_batch = check_fits(file.shape().get(1..).unwrap_or(&[0]), port);
    if as_batch.is_err() && check_fits(file.shape(), port).is_ok() {
        return Ok(Box::new([file.read().map(|sample| sample.unsqueeze(0))].into_iter()));
    }
    as_batch.map_err(|error| error.context(path.display()))?;
    Ok(Box::new(Data::new(file).batches(batch).into_iter().map(|batch| Ok(batch?.swap_remove(0)))))
}

fn images(paths: &[PathBuf], port: &Port, batch: usize, pixels: Option<Pixels>) -> Result<Stream> {
    let has_channels_first = matches!(*port.shape(), [1..=4, _, (5..)]);
    let shape = match *port.shape() {
        [height, width] => [height, width, 1],
        [channels, height, width] if has_channels_first => [height, width, channels],
        [height, width, channels] => [height, width, channels],
        ref other => {
            return Err(Error::new(
                ErrorKind::Shape,
                format!("the model takes {other:?}, which is no image"),
            ));
        }
    };
    if pixels == Some(Pixels::Imagenet) && shape[2] != 3 {
        return Err(Error::new(
            ErrorKind::Shape,
            "--pixels imagenet needs a model of three channels",
        ));
    }
    if pixels.is_none() && port.dtype().is_float() {
        eprintln!("note: the model gets pixels from 0 to 255; for another range, see --pixels");
    }
    let images = Images::new(shape);
    let images = if pixels == Some(Pixels::Imagenet) { images.imagenet() } else { images };
    let chunks: Vec<Vec<PathBuf>> = paths.chunks(batch).map(Vec::from).collect();
    Ok(Box::new(chunks.into_iter().map(move |paths| {
        let read = paths.iter().map(|path| images.read(path)).collect::<Result<Vec<_>>>()?;
        let raw = Tensor::stack(&read, 0).cast(DType::F32);
        let raw = if has_channels_first { raw.permute([0, 3, 1, 2]) } else { raw };
        Ok(match pixels.unwrap_or(Pixels::Raw) {
            Pixels::Raw | Pixels::Imagenet => raw,
            Pixels::Unit => raw / 255.0,
            Pixels::Signed => raw / 127.5 - 1.0,
        })
    })))
}
