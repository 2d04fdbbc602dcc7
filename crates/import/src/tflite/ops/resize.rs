//! Resizing images.

use bitgrad_autograd::Result;

use crate::graph::{Coordinates, Filter, Math, Nearest, Resize, Target, Value};
use crate::limits::damaged;
use crate::tflite::file::Element;
use crate::tflite::site::{Clamp, Site};

pub(super) fn bilinear(site: &mut Site) -> Result<()> {
    let coordinates = match (site.operator.options.field(2)?, site.operator.options.field(3)?) {
        (true, _) => Coordinates::AlignCorners,
        (_, true) => Coordinates::HalfPixel,
        _ => Coordinates::Asymmetric,
    };
    let (input, mut coordinates) = (site.input(0)?, [coordinates; 2]);
    let mut x = site.held(input)?;
    let sizes = [input, site.output()].map(|id| site.sample_shape(id).filter(|own| own.len() == 3));
    if let (Element::Int8, [Some(old), Some(new)]) = (site.info(input).element, sizes) {
        x = site.sized(input)?.0;
        coordinates = [0, 1].map(|axis| in_fixed_point(coordinates[axis], old[axis], new[axis]));
    }
    let resize = resizer(site, coordinates, Filter::Linear)?;
    let y = match site.affine(input).zip(site.affine(site.output())) {
        Some((of_input, result)) => site.mean_of_codes(x, [of_input, result], Clamp::NONE, resize),
        None => resize(site, x),
    };
    site.set(y)
}

/// For int8, TFLite rounds the distance between new cells to 10 bits, which adds up along an axis.
fn in_fixed_point(coordinates: Coordinates, old: usize, new: usize) -> Coordinates {
    let ends = f64::from(matches!(coordinates, Coordinates::AlignCorners) && new > 1);
    let step = (1024.0 * (old as f64 - ends) / (new.max(1) as f64 - ends)).round();
    let is_centred = matches!(coordinates, Coordinates::HalfPixel);
    let start = if is_centred { (step / 2.0).floor() - 512.0 } else { 0.0 };
    Coordinates::Line { start: start / 1024.0, step: step / 1024.0 }
}

pub(super) fn nearest(site: &mut Site) -> Result<()> {
    let options = site.operator.options;
    let (coordinates, nearest) = match (options.field(0)?, options.field(1)?) {
        (true, _) => (Coordinates::AlignCorners, Nearest::TiesUp),
        (_, true) => (Coordinates::Centres, Nearest::Floor),
        _ => (Coordinates::Asymmetric, Nearest::Floor),
    };
    let (input, resize) =
        (site.input(0)?, resizer(site, [coordinates; 2], Filter::Nearest(nearest))?);
    let x = site.held(input)?;
    let y = resize(site, x);
    site.set_copied(site.output(), input, y);
    Ok(())
}

fn resizer(
    site: &mut Site,
    coordinates: [Coordinates; 2],
    filter: Filter,
) -> Result<impl FnOnce(&mut Site, Value) -> Value + use<>> {
    // The first is the image's place.
    let mut operands = vec![0];
    let [height, width] = site.lengths(site.input(1)?, &mut operands)?[..] else {
        return Err(damaged("its size is not a height and a width"));
    };
    Ok(move |site: &mut Site, x| {
        [(1, height), (2, width)].into_iter().fold(x, |x, (axis, length)| {
            operands[0] = x;
            let coordinates = coordinates[axis - 1];
            let resize = Resize { axis, target: Target::Length(length), coordinates, filter };
            site.call(Math::Resize(resize), &operands)
        })
    })
}
