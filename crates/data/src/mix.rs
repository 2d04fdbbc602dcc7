//! Augmentation that makes one sample of two. The partner comes from the whole data and not from the
//! batch, so a sample does not depend on the batch size or the number of ranks.

use std::f64::consts::TAU;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Tensor};

use super::augment::{Rectangle, image_size, moves_with};
use super::random::{Key, Purpose};
use super::{Data, rows};

impl Data {
    /// With each sample's last tensor, integer labels, as one-hot `f32` vectors: what
    /// [`mixup`](Self::mixup), [`cutmix`](Self::cutmix) and `soft_cross_entropy` take.
    #[must_use]
    pub fn one_hot(&self, classes: usize) -> Self {
        self.transformed(move |mut batch, place| {
            if let Some(labels) = batch.last_mut() {
                *labels = one_hot(labels, classes, place.indices)?;
            }
            Ok(batch)
        })
    }

    /// With each sample blended with a random other one, in shares drawn from `Beta(alpha, alpha)`.
    /// An `alpha` of 0.2 is usual, and 1 gives uniform shares.
    ///
    /// All tensors become `f32`. The targets must be floats already, such as [one-hot](Self::one_hot) ones.
    #[must_use]
    pub fn mixup(&self, alpha: f32, seed: u64) -> Self {
        self.augmented(Purpose::Mixup, seed, move |batch, place, keys| {
            let shares = shares(alpha, keys)?;
            let pairs = pairs(batch, place.partners(keys)?)?;
            let blended = |(position, [own, other]): (usize, &[Tensor; 2])| {
                if position > 0 {
                    check_blendable(own)?;
                }
                blend(own, other, &shares)
            };
            pairs.iter().enumerate().map(blended).collect()
        })
    }

    /// With a rectangle of each image replaced by that of a random other one. Its share of the area
    /// is drawn from `Beta(alpha, alpha)`, before the borders cut it. An `alpha` of 1 is usual.
    ///
    /// What [moves with the image](Self::random_crop), such as a mask, is replaced there too. Other
    /// tensors are blended by the areas, and must be floats, such as [one-hot](Self::one_hot) labels.
    #[must_use]
    pub fn cutmix(&self, alpha: f32, seed: u64) -> Self {
        self.augmented(Purpose::CutMix, seed, move |batch, place, keys| {
            let pairs = pairs(batch, place.partners(keys)?)?;
            let Some([images, _]) = pairs.first() else { return Ok(Vec::new()) };
            let size = image_size(images)?;
            let cut = |(share, key): (f32, &Key)| around_random_centre(size, share, *key);
            let cuts: Vec<_> = shares(alpha, keys)?.into_iter().zip(keys).map(cut).collect();
            let share = |cut: &Rectangle| cut.area() as f32 / (size[0] * size[1]) as f32;
            let shares: Vec<f32> = cuts.iter().map(share).collect();
            let mixed = |[own, other]: &[Tensor; 2]| match moves_with(images, own) {
                true => paste(own, other, &cuts),
                false => check_blendable(own).and_then(|()| blend(own, other, &shares)),
            };
            pairs.iter().map(mixed).collect()
        })
    }
}

fn one_hot(labels: &Tensor, classes: usize, indices: &[usize]) -> Result<Tensor> {
    if !matches!(labels.dtype(), DType::I32 | DType::U8) {
        let message = format!("`one_hot` takes labels of i32 or u8, not {}", labels.dtype());
        return Err(Error::new(ErrorKind::DType, message));
    }
    rows::bytes(labels)?;
    rows::build(DType::F32, &[labels.shape(), &[classes]].concat(), |to| {
        for (position, label) in labels.to_vec::<i32>().into_iter().enumerate() {
            let Some(class) = usize::try_from(label).ok().filter(|&class| class < classes) else {
                let message = format!("the label {label} is out of the range 0..{classes}");
                let sample = indices[position / (labels.size() / indices.len())];
                return Err(Error::new(ErrorKind::OutOfRange, message).in_sample(sample));
            };
            to.as_chunks_mut().0[position * classes + class] = 1f32.to_le_bytes();
        }
        Ok(())
    })
}

fn pairs(own: Vec<Tensor>, others: Vec<Tensor>) -> Result<Vec<[Tensor; 2]>> {
    let [ours, theirs] = [&own, &others].map(|batch| rows::types(batch));
    if ours != theirs {
        let message = format!("cannot mix a batch of {ours:?} with other samples of {theirs:?}");
        return Err(Error::new(ErrorKind::Shape, message));
    }
    Ok(own.into_iter().zip(others).map(<[Tensor; 2]>::from).collect())
}

fn check_blendable(targets: &Tensor) -> Result<()> {
    if targets.dtype().is_float() {
        return Ok(());
    }
    let message = format!(
        "cannot blend targets of {}; call `one_hot` first, and train with `soft_cross_entropy`",
        targets.dtype()
    );
    Err(Error::new(ErrorKind::DType, message))
}

/// `shares` are those of `other`, for each row.
fn blend(own: &Tensor, other: &Tensor, shares: &[f32]) -> Result<Tensor> {
    rows::bytes(own).and(rows::bytes(other))?;
    let (ours, theirs) = (own.to_vec::<f32>(), other.to_vec::<f32>());
    let row_len = (own.size() / shares.len().max(1)).max(1);
    rows::build_whole(DType::F32, own.shape(), |to| {
        let sources = ours.chunks(row_len).zip(theirs.chunks(row_len)).zip(shares);
        for (to, ((ours, theirs), share)) in to.as_chunks_mut().0.chunks_mut(row_len).zip(sources) {
            for (to, (ours, theirs)) in to.iter_mut().zip(ours.iter().zip(theirs)) {
                *to = (ours + (theirs - ours) * share).to_le_bytes();
            }
        }
        Ok(())
    })
}

fn paste(own: &Tensor, other: &Tensor, cuts: &[Rectangle]) -> Result<Tensor> {
    let (ours, theirs) = (rows::bytes(own)?, rows::bytes(other)?);
    rows::build_whole(own.dtype(), own.shape(), |to| {
        to.copy_from_slice(ours);
        for (image, cut) in cuts.iter().enumerate() {
            cut.lines(own, image).for_each(|line| to[line.clone()].copy_from_slice(&theirs[line]));
        }
        Ok(())
    })
}

fn around_random_centre(size: [usize; 2], share: f32, key: Key) -> Rectangle {
    let along = |axis: usize| {
        let half = (size[axis] as f64 * f64::from(share).sqrt()) as usize / 2;
        let centre = key.derive(3 + axis as u64).below(size[axis]);
        centre.saturating_sub(half)..size[axis].min(centre + half)
    };
    Rectangle { rows: along(0), columns: along(1) }
}

/// A draw from `Beta(alpha, alpha)` for each key. It is a function of Student's t with `2 alpha`
/// degrees of freedom, which Bailey's polar method gives without rejection.
fn shares(alpha: f32, keys: &[Key]) -> Result<Vec<f32>> {
    if !(alpha > 0.0 && alpha.is_finite()) {
        let message = format!("alpha must be positive and finite, not {alpha}");
        return Err(Error::new(ErrorKind::Usage, message));
    }
    let share = |key: &Key| {
        let squared_radius = libm::expm1(-libm::log(key.derive(1).unit()) / f64::from(alpha));
        let t = squared_radius.sqrt() * libm::cos(TAU * key.derive(2).unit());
        (0.5 + (0.5 / (1.0 + 1.0 / (t * t)).sqrt()).copysign(t)) as f32
    };
    Ok(keys.iter().map(share).collect())
}
