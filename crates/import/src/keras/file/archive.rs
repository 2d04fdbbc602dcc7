//! The `.keras` layout, and the `.weights.h5` file inside it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::io::{Cursor, Read};

use bitgrad_autograd::{Error, ErrorKind, Result, Role};
use hdf5_pure::Group;
use serde_json::Value;
use zip::ZipArchive;
use zip::result::ZipError;

use super::bytes::JSON_WEIGHT;
use super::hdf5::{Hdf5, broken};
use super::json;
use super::objects::{Attribute, Location, Objects, Variable, miscounted};
use super::version::check_version;
use crate::limits::{Budget, damaged};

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
        |name| json::parse(str::from_utf8(&member(name, JSON_WEIGHT)?).map_err(damaged)?);
    let config = document("config.json")?;
    check_version(document("metadata.json")?["keras_version"].as_str())?;
    Ok((config, Archive::new(Hdf5::open(member("model.weights.h5", 1)?, max_bytes)?)?))
}

/// Where Keras 2.12 and 2.13 put a model's layers.
const OLD_LAYERS: &str = "_layer_checkpoint_dependencies";

/// For each class, the numbers that its layers' groups have, in order.
type Numbers = HashMap<String, Vec<u64>>;

pub(super) struct Archive {
    file: Hdf5,
    layers: &'static str,
    /// Saved on Windows, each layer is a group at the root, with its whole path for a name.
    flat: Option<Vec<String>>,
    /// By the path of a model's list of layers.
    listed: RefCell<HashMap<String, Numbers>>,
}

impl Archive {
    pub fn new(file: Hdf5) -> Result<Self> {
        let groups = file.root().groups().map_err(broken)?;
        let is_old = groups.iter().any(|group| group.starts_with(OLD_LAYERS));
        let from_windows = groups.iter().any(|group| group.contains('\\'));
        Ok(Self {
            file,
            layers: if is_old { OLD_LAYERS } else { "layers" },
            flat: from_windows.then_some(groups),
            listed: RefCell::default(),
        })
    }

    fn joined(&self, path: &str, name: &str) -> String {
        match (path, &self.flat) {
            ("", _) => name.into(),
            (_, None) => format!("{path}/{name}"),
            (_, Some(_)) => format!("{path}\\{name}"),
        }
    }

    /// The path of a layer of the model at `model`. Versions number a class's groups differently:
    /// 2.12 and 2.13 count each layer with weights twice. So only their order is relied on.
    fn layer(&self, model: &str, class: &str, ordinal: usize) -> Option<String> {
        let (list, class) = (self.joined(model, self.layers), snake_case(class));
        let mut listed = self.listed.borrow_mut();
        let numbers = listed.entry(list.clone()).or_insert_with(|| self.numbers(&list));
        Some(match numbers.get(&class)?.get(ordinal)? {
            0 => self.joined(&list, &class),
            number => self.joined(&list, &format!("{class}_{number}")),
        })
    }

    fn numbers(&self, list: &str) -> Numbers {
        let names = match &self.flat {
            None => self.file.root().group(list).and_then(|list| list.groups()).unwrap_or_default(),
            Some(paths) => {
                let inside =
                    |path: &String| Some(path.strip_prefix(list)?.strip_prefix('\\')?.into());
                paths.iter().filter_map(inside).collect()
            }
        };
        let mut numbers = Numbers::new();
        for name in &names {
            // A class's own name may end like a number.
            numbers.entry(name.clone()).or_default().push(0);
            if let Some((class, number)) = name.rsplit_once('_')
                && let Ok(number @ 1..) = number.parse()
            {
                numbers.entry(class.into()).or_default().push(number);
            }
        }
        numbers.values_mut().for_each(|numbers| numbers.sort());
        numbers
    }

    fn path(&self, attributes: &[Attribute]) -> Option<String> {
        attributes.iter().try_fold(String::new(), |path, attribute| match attribute {
            Attribute::Layer(rank) => self.layer(&path, &rank.class, rank.ordinal),
            Attribute::Named(name) => Some(self.joined(&path, name)),
        })
    }

    /// The group of a layer's own variables, and their number.
    fn vars(&self, location: &Location) -> Result<(Group, usize)> {
        let absent = || Error::new(ErrorKind::Mismatch, "the file has no weights for it");
        let path = self.path(&location.0).ok_or_else(absent)?;
        let group = self.file.root().group(&format!("{path}/vars")).map_err(broken)?;
        let count = group.datasets().map_err(broken)?.len();
        Ok((group, count))
    }
}

impl Objects for Archive {
    /// A shared layer is saved once, so its class has too few groups in each later model.
    fn is_shared(&self, _: &Location, location: &Location) -> bool {
        let [model @ .., Attribute::Layer(rank)] = &location.0[..] else { return false };
        self.path(model).and_then(|model| self.layer(&model, &rank.class, rank.count - 1)).is_none()
    }

    fn count(&self, location: &Location) -> usize {
        self.vars(location).map_or(0, |(_, count)| count)
    }

    fn variables(&self, location: &Location, which: &[(&str, Role)]) -> Result<Vec<Variable>> {
        let (group, count) = self.vars(location)?;
        if count != which.len() {
            return Err(miscounted(which, count));
        }
        // They are numbered, the parameters first.
        let (mut params, mut states) =
            (0.., which.iter().filter(|it| it.1 == Role::Param).count()..);
        let numbers = which.iter().filter_map(|&(_, role)| match role {
            Role::Param => params.next(),
            _ => states.next(),
        });
        numbers.map(|number| Ok((None, self.file.tensor(&group, &number.to_string())?))).collect()
    }
}

/// By Keras's rule, which makes `p_re_lu` of `PReLU` and `conv2d_transpose` of `Conv2DTranspose`.
fn snake_case(class: &str) -> String {
    // `register_keras_serializable` puts a package in front.
    let letters: Vec<char> = class.rsplit('>').next().unwrap_or(class).chars().collect();
    let is_lower = |at: usize| letters.get(at).is_some_and(char::is_ascii_lowercase);
    let mut name = String::from(if letters.first() == Some(&'_') { "private" } else { "" });
    for (at, letter) in letters.iter().enumerate() {
        if letter.is_ascii_uppercase() && at > 0 && (is_lower(at - 1) || is_lower(at + 1)) {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}
