//! Random crops, flips and erasing. They copy runs of bytes, so they work on any dtype.

use std::ops::{Range, RangeInclusive};

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};

use super::random::{Key, Purpose};
use super::{Data, rows};

impl Data {
    /// With each image padded by `padding` zeros on all sides, then cut to `[height, width]` at a
    /// random place. The image is a sample's first tensor: `[height, width, channels]`, or
    /// `[height, width]`.
    ///
    /// Every other tensor of the sample that starts with that height and width, such as a mask,
    /// moves with the image, and is padded with zeros too.
    #[must_use]
    pub fn random_crop(&self, size: [usize; 2], padding: usize, seed: u64) -> Self {
        self.random_crop_with_label(size, padding, 0, seed)
    }

    /// [`random_crop`](Self::random_crop), which pads the masks with `label`: the one that the loss ignores.
    #[must_use]
    pub fn random_crop_with_label(
        &self,
        size: [usize; 2],
        padding: usize,
        label: i32,
        seed: u64,
    ) -> Self {
        self.with_images(Purpose::Crop, seed, move |position, images, keys| {
            crop(images, keys, size, padding, if position == 0 { 0 } else { label })
        })
    }

    /// With each image mirrored left to right, half of the time. See
    /// [`random_crop`](Self::random_crop) for what an image is, and what moves with it.
    #[must_use]
    pub fn random_flip(&self, seed: u64) -> Self {
        self.with_images(Purpose::Flip, seed, |_, images, keys| flip(images, keys))
    }

    /// With a rectangle of zeros in a share `probability` of the images. As in torchvision, it covers
    /// a share of the area that is drawn from `area`, usually `0.02..=0.33`, and its sides are in a
    /// ratio between 0.3 and 3.3. Masks stay as they are.
    #[must_use]
    pub fn random_erase(&self, probability: f32, area: RangeInclusive<f32>, seed: u64) -> Self {
        self.with_images(Purpose::Erase, seed, move |position, images, keys| match position {
            0 => erase(images, keys, probability, &area),
            _ => Ok(images.clone()),
        })
    }

    /// `change` gets each tensor that moves with the images, after its position in the batch.
    fn with_images(
        &self,
        purpose: Purpose,
        seed: u64,
        change: impl Fn(usize, &Tensor, &[Key]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.augmented(purpose, seed, move |batch, _, keys| {
            let Some(images) = batch.first() else { return Ok(batch) };
            image_size(images)?;
            let moved = |(position, tensor): (usize, &Tensor)| match moves_with(images, tensor) {
                true => change(position, tensor, keys),
                false => Ok(tensor.clone()),
            };
            batch.iter().enumerate().map(moved).collect()
        })
    }
}

/// The height and width of a batch of images.
pub(crate) fn image_size(images: &Tensor) -> Result<[usize; 2]> {
    if !matches!(images.rank(), 3 | 4) || images.shape()[1..].contains(&0) {
        let message = format!(
            "this augmentation takes images of [height, width, channels], not {:?}",
            images.shape().get(1..).unwrap_or_default()
        );
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok([images.dim(1), images.dim(2)])
}

pub(crate) fn moves_with(images: &Tensor, tensor: &Tensor) -> bool {
    tensor.shape().get(1..3) == images.shape().get(1..3)
}

/// A part of an image.
pub(crate) struct Rectangle {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Rectangle {
    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// The bytes that it covers in one image of a batch.
    pub fn lines(&self, images: &Tensor, image: usize) -> impl Iterator<Item = Range<usize>> {
        let [whole, line, pixel] =
            [1, 2, 3].map(|axis| rows::span(images, &images.shape()[axis..]));
        self.rows.clone().map(move |y| {
            let start = image * whole + y * line;
            start + self.columns.start * pixel..start + self.columns.end * pixel
        })
    }
}

fn erase(
    images: &Tensor,
    keys: &[Key],
    probability: f32,
    area: &RangeInclusive<f32>,
) -> Result<Tensor> {
    /// Some rectangles do not fit. After so many, an image stays whole.
    const ATTEMPTS: u64 = 10;
    let (least, most) = (*area.start(), *area.end());
    if area.is_empty()
        || ![probability, least, most].iter().all(|share| (0.0..=1.0).contains(share))
    {
        let message = format!(
            "erasing takes a probability and a range of areas within [0, 1], not {probability} and {area:?}"
        );
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let ([height, width], from) = (image_size(images)?, rows::bytes(images)?);
    let attempt = |key: Key| {
        let share = f64::from(least) + f64::from(most - least) * key.derive(0).unit();
        let (pixels, ratio) =
            (share * (height * width) as f64, 0.3 * libm::pow(11.0, key.derive(1).unit()));
        let along = |draw, square: f64, len: usize| {
            let side = square.sqrt().round() as usize;
            let start = (side < len).then(|| key.derive(draw).below(len - side + 1))?;
            Some(start..start + side)
        };
        Some(Rectangle {
            rows: along(2, pixels * ratio, height)?,
            columns: along(3, pixels / ratio, width)?,
        })
    };
    rows::build_whole(images.dtype(), images.shape(), |to| {
        to.copy_from_slice(from);
        for (image, key) in keys.iter().enumerate() {
            if key.derive(0).unit() < f64::from(probability)
                && let Some(erased) = (1..=ATTEMPTS).find_map(|number| attempt(key.derive(number)))
            {
                erased.lines(images, image).for_each(|line| to[line].fill(0));
            }
        }
        Ok(())
    })
}

fn crop(
    images: &Tensor,
    keys: &[Key],
    size: [usize; 2],
    padding: usize,
    fill: i32,
) -> Result<Tensor> {
    let (height, width, channels) = (images.dim(1), images.dim(2), &images.shape()[3..]);
    let slack = |len: usize, kept| len.checked_add(padding.checked_mul(2)?)?.checked_sub(kept);
    let (Some(slack_y), Some(slack_x)) = (slack(height, size[0]), slack(width, size[1])) else {
        let message = format!(
            "cannot crop {size:?} from an image of {:?} padded by {padding}",
            [height, width]
        );
        return Err(Error::new(ErrorKind::Shape, message));
    };
    let (from, pixel) = (rows::bytes(images)?, rows::span(images, channels));
    rows::build(images.dtype(), &[&[keys.len()], &size[..], channels].concat(), |to| {
        if fill != 0 {
            let element = Tensor::from(fill).cast(images.dtype());
            if element.item::<f64>() != f64::from(fill) {
                let message = format!("a mask of {} cannot hold the label {fill}", images.dtype());
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
            let element = rows::bytes(&element)?;
            to.chunks_exact_mut(element.len()).for_each(|to| to.copy_from_slice(element));
        }
        for (image, key) in keys.iter().enumerate() {
            let (top, left) = (key.derive(0).below(slack_y + 1), key.derive(1).below(slack_x + 1));
            // Coordinates are those of the padded image.
            let columns = left.max(padding)..(left + size[1]).min(padding + width);
            if columns.is_empty() {
                continue;
            }
            for y in top.max(padding)..(top + size[0]).min(padding + height) {
                let source = (image * height + y - padding) * width + columns.start - padding;
                let target = (image * size[0] + y - top) * size[1] + columns.start - left;
                let len = columns.len() * pixel;
                to[target * pixel..][..len].copy_from_slice(&from[source * pixel..][..len]);
            }
        }
        Ok(())
    })
}

fn flip(images: &Tensor, keys: &[Key]) -> Result<Tensor> {
    let [image, line, pixel] = [1, 2, 3].map(|axis| rows::span(images, &images.shape()[axis..]));
    let from = rows::bytes(images)?;
    if from.is_empty() {
        return Ok(images.clone());
    }
    rows::build_whole(images.dtype(), images.shape(), |to| {
        to.copy_from_slice(from);
        for (image, _) in to.chunks_exact_mut(image).zip(keys).filter(|(_, key)| key.below(2) == 1)
        {
            image.chunks_exact_mut(line).for_each(<[u8]>::reverse);
            if pixel > 1 {
                image.chunks_exact_mut(pixel).for_each(<[u8]>::reverse);
            }
        }
        Ok(())
    })
}
