//! The preprocessing that Larq Zoo's models were trained and scored with.

use bitgrad_autograd::{Result, Tensor};
use image::RgbImage;

const MEAN: [f32; 3] = [0.485 * 255.0, 0.456 * 255.0, 0.406 * 255.0];
const DEVIATION: [f32; 3] = [0.229 * 255.0, 0.224 * 255.0, 0.225 * 255.0];

/// The crop leaves out a border that would take so many pixels of the result.
const BORDER: usize = 32;

/// The centre of the image, resized to `[height, width]` and standardized.
pub fn preprocess(image: &RgbImage, size: [usize; 2]) -> Result<Tensor> {
    let whole = [image.height() as usize, image.width() as usize];
    let side = size[0].min(size[1]);
    let kept = (side as f64 / (side + BORDER) as f64) as f32;
    let [rows, columns] = [(0, 1), (1, 0)].map(|(axis, other)| {
        // The largest window with the result's proportions, less the border.
        let largest = whole[axis].min(whole[other] * size[axis] / size[other]);
        let len = ((kept * largest as f32) as usize).max(1);
        bicubic_taps((whole[axis] - len).div_ceil(2), len, size[axis])
    });
    let mut values = Vec::with_capacity(size[0] * size[1] * 3);
    for row in &rows {
        for column in &columns {
            values.extend((0..3).map(|channel| {
                let pixel = |x, y| f32::from(image.get_pixel(x, y)[channel]);
                let value = interpolate(column, |x| interpolate(row, |y| pixel(x, y)));
                (value - MEAN[channel]) / DEVIATION[channel]
            }));
        }
    }
    Tensor::new(&values, [size[0], size[1], 3])
}

/// Four coordinates, each with its weight.
type Taps = [(u32, f32); 4];

fn interpolate(taps: &Taps, value: impl Fn(u32) -> f32) -> f32 {
    taps.iter().map(|&(at, weight)| value(at) * weight).sum()
}

/// For each of `size` pixels, its taps among the `len` from `start` on.
///
/// This is TensorFlow 1's `resize_bicubic`, which no filter of the `image` crate matches: it has no
/// antialiasing, puts pixels at whole coordinates, and rounds their distances to 1,024ths.
fn bicubic_taps(start: usize, len: usize, size: usize) -> Vec<Taps> {
    const STEPS: f32 = 1024.0;
    let scale = len as f32 / size as f32;
    let taps = |target: usize| {
        let source = target as f32 * scale;
        let fraction = (source.fract() * STEPS).round_ties_even() / STEPS;
        [-1, 0, 1, 2].map(|tap: isize| {
            let at = (source as usize).saturating_add_signed(tap).min(len - 1);
            ((start + at) as u32, cubic((tap as f32 - fraction).abs()))
        })
    };
    (0..size).map(taps).collect()
}

/// The cubic convolution kernel of Keys (1981).
fn cubic(distance: f32) -> f32 {
    const A: f32 = -0.75;
    if distance <= 1.0 {
        ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0
    } else {
        A * (((distance - 5.0) * distance + 8.0) * distance - 4.0)
    }
}
