//! Random crops and flips. They copy runs of bytes, so they work on any dtype.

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
        self.with_images(Purpose::Crop, seed, move |images, keys| crop(images, keys, size, padding))
    }

    /// With each image mirrored left to right, half of the time. See
    /// [`random_crop`](Self::random_crop) for what an image is, and what moves with it.
    #[must_use]
    pub fn random_flip(&self, seed: u64) -> Self {
        self.with_images(Purpose::Flip, seed, flip)
    }

    fn with_images(
        &self,
        purpose: Purpose,
        seed: u64,
        change: impl Fn(&Tensor, &[Key]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.augmented(purpose, seed, move |batch, _, keys| {
            let Some(images) = batch.first() else { return Ok(batch) };
            if !matches!(images.rank(), 3 | 4) || images.shape()[1..].contains(&0) {
                let message = format!(
                    "crops and flips take images of [height, width, channels], not {:?}",
                    &images.shape()[1..]
                );
                return Err(Error::new(ErrorKind::Shape, message));
            }
            let moves = |tensor: &Tensor| tensor.shape().get(1..3) == images.shape().get(1..3);
            let moved = |tensor: &Tensor| match moves(tensor) {
                true => change(tensor, keys),
                false => Ok(tensor.clone()),
            };
            batch.iter().map(moved).collect()
        })
    }
}

fn crop(images: &Tensor, keys: &[Key], size: [usize; 2], padding: usize) -> Result<Tensor> {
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
    rows::build(images.dtype(), images.shape(), |to| {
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
