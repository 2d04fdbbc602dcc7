//! Image files, alone or in folders.

mod decode;
mod folder;
mod imagenet;

use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result, Tensor};
use image::imageops::FilterType;

use super::file;
pub use folder::ImageFolder;

/// Reads PNG, JPEG, BMP, GIF, WebP and TIFF files as `u8` tensors of one shape.
///
/// An image is turned upright by its EXIF orientation, and stretched to the size with a bilinear,
/// antialiased filter. Of several frames or pages, the first is read.
///
/// ```no_run
/// # use {bitgrad_autograd::*, bitgrad_data::*};
/// let images = Images::new([64, 64, 3]);
/// let train = images.folder("pets/train")?;
/// let test = images.folder_with_classes("pets/test", train.classes())?;
/// let batches = Data::new(train).shuffled(0).random_flip(0).batches(32).prefetch(2);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Images {
    shape: [usize; 3],
    max_bytes: u64,
    imagenet: bool,
}

impl Images {
    /// For `[height, width, channels]`. The channels are 1 (grey), 3 (RGB) or 4 (RGBA).
    pub fn new(shape: [usize; 3]) -> Self {
        Self { shape, max_bytes: 512 << 20, imagenet: false }
    }

    /// Refuses an image that takes more than this, on disk or decoded. The default is 512 MiB.
    #[must_use]
    pub fn max_bytes(self, max_bytes: u64) -> Self {
        Self { max_bytes, ..self }
    }

    /// Gives the `f32` values of Larq Zoo's `preprocess_input`, for three channels: the centre of
    /// the image is cut out, resized with a bicubic filter, and standardized by ImageNet's means
    /// and deviations.
    #[must_use]
    pub fn imagenet(self) -> Self {
        Self { imagenet: true, ..self }
    }

    /// One image. Its content decides its format, whatever its name.
    ///
    /// # Errors
    /// If the file cannot be read or decoded, or is past the limit.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Tensor> {
        let (path, (width, height)) = (path.as_ref(), self.size()?);
        let mut image = file::about(path, || decode::decode(path, self.max_bytes))?;
        if self.imagenet {
            return imagenet::preprocess(&image.into_rgb8(), [self.shape[0], self.shape[1]]);
        }
        if (image.width(), image.height()) != (width, height) {
            image = image.resize_exact(width, height, FilterType::Triangle);
        }
        let pixels = match self.shape[2] {
            1 if image.color().has_color() => {
                image.into_rgb8().pixels().map(|rgb| grey(rgb.0)).collect()
            }
            1 => image.into_luma8().into_raw(),
            3 => image.into_rgb8().into_raw(),
            _ => image.into_rgba8().into_raw(),
        };
        Tensor::new(&pixels, self.shape)
    }

    /// The width and height.
    fn size(&self) -> Result<(u32, u32)> {
        let channels = if self.imagenet { "3" } else { "1, 3 or 4" };
        match (self.shape, self.imagenet) {
            ([height @ 1..=0xffff, width @ 1..=0xffff, 3], _)
            | ([height @ 1..=0xffff, width @ 1..=0xffff, 1 | 4], false) => {
                Ok((width as u32, height as u32))
            }
            (shape, _) => {
                let message = format!("an image is [height, width, {channels}], not {shape:?}");
                Err(Error::new(ErrorKind::Shape, message))
            }
        }
    }
}

/// By ITU-R BT.601, as Pillow, OpenCV and TensorFlow do it. The `image` crate uses BT.709.
fn grey(rgb: [u8; 3]) -> u8 {
    let [red, green, blue] = rgb.map(u32::from);
    ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
}

/// Whether a file's content or its name says that it is an image. One that is damaged, or of a
/// format that [`Images::read`] lacks, counts too, so that it is never passed over.
///
/// # Errors
/// If the name does not say so, and the file cannot be read.
pub fn is_image(path: &Path) -> Result<bool> {
    file::about(path, || decode::is_image(path))
}
