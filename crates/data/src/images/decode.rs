//! Telling image files from others, and decoding them.

use std::fs::{self, File};
use std::io::{Cursor, Read};
use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result};
use image::ImageFormat::{self, Bmp, Gif, Jpeg, Png, Pnm, Tiff, WebP};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits};

use crate::file::{self, damaged};

/// The formats that are read.
pub const FORMATS: &str = "PNG, JPEG, BMP, GIF, WebP or TIFF";

/// Of images that the `image` crate has never heard of, cameras' raw files and DICOM among them.
const OTHER_EXTENSIONS: [&str; 20] = [
    "arw", "cr2", "cr3", "dcm", "dng", "fits", "heic", "heif", "hif", "j2k", "jp2", "jpe", "jxl",
    "nef", "orf", "pcx", "psd", "raf", "rw2", "svg",
];

/// Enough of a file to hold its signature.
const START: usize = 16;

pub fn is_image(path: &Path) -> Result<bool> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if ImageFormat::from_extension(&extension).is_some() || OTHER_EXTENSIONS.contains(&&*extension)
    {
        return Ok(true);
    }
    // A pipe can be read only once.
    if !fs::metadata(path)?.is_file() {
        return Ok(false);
    }
    let mut start = Vec::new();
    File::open(path)?.take(START as u64).read_to_end(&mut start)?;
    Ok(match image::guess_format(&start) {
        // Text may start with these two-letter signatures: `BMI,age` or `P1,P2`.
        Ok(Bmp) => start.get(6..10) == Some(&[0; 4]),
        Ok(Pnm) => matches!(start[..], [_, b'5' | b'6', b'\n', ..]),
        Ok(_) => true,
        Err(_) => matches!(start.get(4..12), Some(b"ftypheic" | b"ftypheix" | b"ftypmif1")),
    })
}

/// The image, upright.
pub fn decode(path: &Path, max_bytes: u64) -> Result<DynamicImage> {
    let too_large = || damaged(format!("the image is over the limit (`max_bytes`) of {max_bytes}"));
    let failed = |error| match error {
        ImageError::Limits(_) => too_large(),
        ImageError::Unsupported(_) => Error::new(ErrorKind::Unsupported, error),
        error => damaged(format!("truncated or damaged: {}", error.to_string().trim_end())),
    };
    let mut bytes = Vec::new();
    let len = file::open(path)?.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes)?;
    let format = match image::guess_format(&bytes) {
        _ if len as u64 > max_bytes => return Err(too_large()),
        Ok(Jpeg) if !jpeg_ends(&bytes) => {
            return Err(damaged("truncated or damaged: the JPEG has no end marker"));
        }
        Ok(format @ (Png | Jpeg | Bmp | Gif | WebP | Tiff)) => format,
        Ok(format) => return Err(damaged(format!("not a {FORMATS} file, but {format:?}"))),
        Err(_) => return Err(damaged(format!("not a {FORMATS} file"))),
    };
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(max_bytes);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(failed)?;
    if decoder.total_bytes() > max_bytes {
        return Err(too_large());
    }
    let orientation = decoder.orientation().map_err(failed)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(failed)?;
    if image.width() == 0 || image.height() == 0 {
        return Err(damaged("the image has no pixels"));
    }
    let floats = image.as_flat_samples_f32().map_or(&[][..], |floats| floats.samples);
    if let Some(value) = floats.iter().find(|value| !(0.0..=1.0).contains(*value)) {
        let message = format!("a pixel is {value}, but float pixels are read only from 0 to 1");
        return Err(Error::new(ErrorKind::OutOfRange, message));
    }
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder would fill the missing part of a JPEG with grey, and say nothing.
fn jpeg_ends(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: u8 = 0xd9;
    // Segments are stepped over, since a thumbnail inside one has an end marker of its own.
    let mut at = 2;
    loop {
        at += match bytes.get(at..).unwrap_or_default() {
            [0xff, START_OF_SCAN, scan @ ..] => {
                return scan.windows(2).any(|pair| pair == [0xff, END_OF_IMAGE]);
            }
            &[0xff, 0xc0..=0xfe, high, low, ..] => 2 + usize::from(u16::from_be_bytes([high, low])),
            [] => return false,
            _ => 1,
        };
    }
}
