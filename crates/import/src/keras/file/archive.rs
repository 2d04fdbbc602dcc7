//! The `.keras` layout.

use std::fmt;
use std::io::{Cursor, Read};

use bitgrad_autograd::{Result, Tensor};
use hdf5_pure::Group;
use serde_json::Value;
use zip::ZipArchive;
use zip::result::ZipError;

use super::hdf5::{Hdf5, broken};
use super::json;
use super::version::check_version;
use crate::limits::{Budget, damaged};

/// Parsed, JSON takes many times its size. A model of a thousand layers has about one MiB.
const CONFIG_WEIGHT: u64 = 32;

/// The model's configuration, and its weights.
pub(super) fn open(bytes: Vec<u8>, max_bytes: u64) -> Result<(Value, Archive)> {
    let unzipping =
        |error: &dyn fmt::Display| damaged(format!("truncated or damaged zip file: {error}"));
    let mut zip = ZipArchive::new(Cursor::new(bytes)).map_err(|error| unzipping(&error))?;
    let budget = Budget::new(max_bytes);
    let mut member = |name: &str, weight: u64| {
        let member = zip.by_name(name).map_err(|error| match error {
            ZipError::FileNotFound => {
                damaged(format!("not a .keras file: this zip file has no {name}"))
            }
            error => unzipping(&error),
        })?;
        let (size, mut bytes) = (member.size(), Vec::new());
        budget.spend(size.saturating_mul(weight), &format!("once unpacked, {name}"))?;
        // Asking for one byte more reaches the end, where the checksum is verified.
        let len = member
            .take(size.saturating_add(1))
            .read_to_end(&mut bytes)
            .map_err(|error| unzipping(&error))?;
        if len as u64 == size {
            Ok(bytes)
        } else {
            Err(unzipping(&format!("{name} has the wrong size")))
        }
    };
    let mut document =
        |name| json::parse(str::from_utf8(&member(name, CONFIG_WEIGHT)?).map_err(damaged)?);
    let config = document("config.json")?;
    check_version(document("metadata.json")?["keras_version"].as_str())?;
    let file = Hdf5::open(member("model.weights.h5", 1)?, max_bytes)?;

    let groups = file.root().groups().map_err(broken)?;
    let is_old = groups.iter().any(|group| group.starts_with(OLD_LAYERS));
    let from_windows = groups.iter().any(|group| group.contains('\\'));
    let archive = Archive {
        file,
        layers: if is_old { OLD_LAYERS } else { "layers" },
        joint: if from_windows { "\\" } else { "/" },
    };
    Ok((config, archive))
}

/// Where Keras 2.12 and 2.13 put a model's layers.
const OLD_LAYERS: &str = "_layer_checkpoint_dependencies";

/// The Python attributes that lead from the model to a layer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Location(Vec<Attribute>);

#[derive(Clone, Debug)]
enum Attribute {
    Layers,
    Named(String),
}

impl Location {
    /// The layer that is number `ordinal` of its class in the model at this location.
    pub fn layer(&self, class: &str, ordinal: usize) -> Self {
        let suffix = if ordinal == 0 { String::new() } else { format!("_{ordinal}") };
        Self(
            [&self.0[..], &[Attribute::Layers, Attribute::Named(snake_case(class) + &suffix)]]
                .concat(),
        )
    }

    /// A layer that the one at this location holds.
    pub fn attribute(&self, name: &str) -> Self {
        Self([&self.0[..], &[Attribute::Named(name.into())]].concat())
    }
}

/// By Keras's rule, which makes `p_re_lu` of `PReLU` and `conv2d_transpose` of `Conv2DTranspose`.
fn snake_case(class: &str) -> String {
    let letters: Vec<char> = class.chars().collect();
    let is_lower = |at: usize| letters.get(at).is_some_and(char::is_ascii_lowercase);
    let mut name = String::new();
    for (at, letter) in letters.iter().enumerate() {
        if letter.is_ascii_uppercase() && at > 0 && (is_lower(at - 1) || is_lower(at + 1)) {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

pub(crate) struct Archive {
    file: Hdf5,
    layers: &'static str,
    joint: &'static str,
}

impl Archive {
    pub fn has(&self, location: &Location) -> bool {
        self.variables(location).is_ok()
    }

    /// The layer's own weights, in the order in which it made them.
    pub fn weights(&self, location: &Location) -> Result<Vec<Tensor>> {
        let group = self.variables(location)?;
        let count = group.datasets().map_err(broken)?.len();
        (0..count).map(|number| self.file.tensor(&group, &number.to_string())).collect()
    }

    fn variables(&self, location: &Location) -> Result<Group> {
        let names = location.0.iter().map(|attribute| match attribute {
            Attribute::Layers => self.layers,
            Attribute::Named(name) => name,
        });
        let path = names.collect::<Vec<_>>().join(self.joint);
        self.file.root().group(&format!("{path}/vars")).map_err(broken)
    }
}
