//! Typed fields of JSON, with errors that name them.

use bitgrad_autograd::{Error, ErrorKind, Result};
use serde_json::Value;

use crate::limits::damaged;

/// An object of JSON. A field that is null counts as left out.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(pub &'a Value);

impl<'a> Fields<'a> {
    pub fn get<T>(
        self,
        name: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || damaged(format!("`{name}` must be {kind}"));
        let given = self.0.get(name).filter(|value| !value.is_null());
        given.map(|value| read(value).ok_or_else(wrong)).transpose()
    }

    pub fn part(self, name: &str) -> Result<Option<Self>> {
        self.get(name, "an object", |value| value.is_object().then_some(Self(value)))
    }

    pub fn text(self, name: &str, default: &'a str) -> Result<&'a str> {
        Ok(self.get(name, "a string", Value::as_str)?.unwrap_or(default))
    }

    pub fn number(self, name: &str, default: f64) -> Result<f64> {
        let read = |value: &Value| value.as_f64().filter(|x| (0.0..=f32::MAX.into()).contains(x));
        Ok(self.get(name, "a number of at least 0", read)?.unwrap_or(default))
    }

    pub fn size(self, name: &str, default: usize) -> Result<usize> {
        let read = |value: &Value| value.as_u64().filter(|size| (1..1 << 31).contains(size));
        Ok(self
            .get(name, "a whole number from 1 to 2^31 - 1", read)?
            .map_or(default, |size| size as usize))
    }

    pub fn flag(self, name: &str) -> Result<bool> {
        Ok(self.get(name, "true or false", Value::as_bool)?.unwrap_or(false))
    }
}

pub(super) fn unsupported(what: String, known: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{what} cannot be imported; bitgrad reads {known}"))
}
