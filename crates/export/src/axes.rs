//! Which of a network's axes are open, and what they are called.

use std::ops::RangeInclusive;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, TensorSpec};
use bitgrad_layers::Network;
use bitgrad_layers::internal::axis_ranges;
use bitgrad_runtime::internal::{Input, MAX_OPEN_AXES, Size};

/// A network's inputs, as a file describes them.
#[derive(PartialEq)]
pub(crate) struct Axes {
    /// Those of the open axes, apart from the batch's. The first is symbol 1.
    pub names: Vec<String>,
    pub inputs: Vec<Input>,
    /// The batch size that the inputs fix, if they do.
    pub fixed_batch: Option<usize>,
    /// The symbol of the axis along which a stream goes on.
    pub time: Option<usize>,
    /// The sizes that the user has stated, by the name of their axis.
    ranges: Vec<(String, RangeInclusive<usize>)>,
}

/// What is assumed of two inputs' open axes that the user has not named.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unnamed {
    /// Each has its own size.
    Apart,
    /// Both lengths are one, and so are both heights.
    Tied,
}

impl Axes {
    pub fn new(network: &Network, streams: bool, unnamed: Unnamed) -> Result<Self> {
        let specs = network.inputs();
        let mut axes = Self {
            names: vec![],
            inputs: vec![],
            fixed_batch: fixed_batch(specs)?,
            time: None,
            ranges: axis_ranges(network).into(),
        };
        let time = specs.iter().find_map(|spec| given_name(spec, 1)).unwrap_or("length");
        let is_open = |spec: &&TensorSpec| spec.shape().iter().skip(1).any(Option::is_none);
        let is_apart = unnamed == Unnamed::Apart && specs.iter().filter(is_open).count() > 1;
        for (position, spec) in specs.iter().enumerate() {
            check(spec)?;
            let unnamed =
                if specs.len() == 1 { "input".into() } else { format!("input_{position}") };
            let name = spec.name().map_or(unnamed, String::from);
            let mut shape = Vec::new();
            for (axis, size) in spec.shape().iter().enumerate().skip(1) {
                let is_time = streams && axis == 1;
                let axis_name = match (size, given_name(spec, axis)) {
                    (Some(size), _) => {
                        shape.push(Size::Fixed(*size));
                        continue;
                    }
                    _ if is_time => time.into(),
                    (_, Some(given)) => given.into(),
                    _ if is_apart => format!("{name}_{}", default_name(spec, axis)),
                    _ => default_name(spec, axis),
                };
                let symbol = axes.symbol(axis_name);
                axes.time = axes.time.or(is_time.then_some(symbol));
                shape.push(Size::Open(symbol));
            }
            axes.inputs.push(Input { name, dtype: spec.dtype(), shape });
        }
        if axes.names.len() > MAX_OPEN_AXES {
            let message = format!("a model may leave at most {MAX_OPEN_AXES} axes open");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if streams && axes.time.is_none() {
            let message = "a stream goes on along axis 1, so an input must have `None` there";
            return Err(Error::new(ErrorKind::Shape, message));
        }
        Ok(axes)
    }

    /// Refuses a stated range that is of no axis, or too short to show how the model follows it.
    pub fn check_ranges(&self) -> Result<()> {
        for (name, range) in &self.ranges {
            let fault = if !self.names.contains(name) {
                format!("is of no open axis; the network has {:?}", self.names)
            } else if *range.start() == 0 || *range.end() > i32::MAX as usize {
                format!("must lie within 1..={}", i32::MAX)
            } else if range.end().saturating_sub(*range.start()) < 2 {
                "must have three sizes or more; give a single one in the `TensorSpec`".into()
            } else {
                continue;
            };
            let message = format!("the range {range:?} of `{name}` {fault}");
            return Err(Error::new(ErrorKind::Usage, message));
        }
        Ok(())
    }

    /// The stated range of the open axis at this position, if it has one.
    pub fn range(&self, axis: usize) -> Option<&RangeInclusive<usize>> {
        self.ranges.iter().find(|(name, _)| *name == self.names[axis]).map(|(_, range)| range)
    }

    /// Whether each size lies in its stated range.
    pub fn allow(&self, sizes: &[usize]) -> bool {
        (0..).zip(sizes).all(|(axis, size)| self.range(axis).is_none_or(|it| it.contains(size)))
    }

    /// What an error says of the trace that it comes from.
    pub fn place(&self, batch: usize, sizes: &[usize]) -> String {
        let parts = self.names.iter().zip(sizes).map(|(name, size)| format!("{name} {size}"));
        let (parts, at) = (Vec::from_iter(parts), if sizes.is_empty() { "" } else { " at " });
        format!("export, tried on a batch of {batch}{at}{}", parts.join(", "))
    }

    fn symbol(&mut self, name: String) -> usize {
        let known = self.names.iter().position(|known| *known == name);
        1 + known.unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        })
    }
}

fn given_name(spec: &TensorSpec, axis: usize) -> Option<&str> {
    spec.axis_names().find(|&(named, _)| named == axis).map(|(_, name)| name)
}

fn default_name(spec: &TensorSpec, axis: usize) -> String {
    let (shape, is_open) = (spec.shape(), |size: &&Option<usize>| size.is_none());
    let [before, all] = [&shape[1..axis], &shape[1..]].map(|it| it.iter().filter(is_open).count());
    match (shape.len(), all) {
        (..4, _) if before == 0 => "length".into(),
        (4, 1) if axis < 3 => ["height", "width"][axis - 1].into(),
        (4.., 2) => ["height", "width"][before].into(),
        (5.., 3) => ["depth", "height", "width"][before].into(),
        _ => format!("axis_{axis}"),
    }
}

fn fixed_batch(specs: &[TensorSpec]) -> Result<Option<usize>> {
    let mut sizes = specs.iter().map(|spec| spec.shape().first().copied().flatten());
    let first =
        sizes.next().ok_or_else(|| Error::new(ErrorKind::Usage, "a model needs an input"))?;
    if first == Some(0) || sizes.any(|size| size != first) {
        return Err(Error::new(
            ErrorKind::Shape,
            "the first axis of every input must be `None`, or one batch size of at least 1",
        ));
    }
    Ok(first)
}

fn check(spec: &TensorSpec) -> Result<()> {
    if !matches!(spec.dtype(), DType::F32 | DType::U8 | DType::I8 | DType::I32) {
        let message = format!("a model takes f32, u8, i8 or i32, not {spec}");
        return Err(Error::new(ErrorKind::DType, message));
    }
    if spec.shape().is_empty() {
        return Err(Error::new(ErrorKind::Shape, format!("the input {spec} needs a batch axis")));
    }
    match spec.axis_names().find(|&(axis, _)| spec.shape().get(axis) != Some(&None)) {
        Some((axis, name)) => {
            let message = format!("`{name}` names axis {axis} of {spec}, which is not open");
            Err(Error::new(ErrorKind::Shape, message))
        }
        None => Ok(()),
    }
}
