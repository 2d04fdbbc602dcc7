//! What a `.npy` file says that it holds.

use std::io::Read;
use std::ops::Range;

use bitgrad_autograd::{DType, Error, ErrorKind, Result};
use bitgrad_ir::Shape;
use half::f16;
use serde_json::Value;

use crate::file::damaged;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER: usize = 10_000;

#[derive(Debug)]
pub(super) struct Header {
    pub shape: Shape,
    pub fortran: bool,
    pub element: Stored,
    /// Where the values start.
    pub offset: u64,
}

/// The type of the file's elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stored {
    kind: Kind,
    pub width: usize,
    big_endian: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bool,
    Float,
    Int,
    Uint,
}

impl Header {
    pub fn read(file: &mut impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        file.take(MAX_HEADER as u64).read_to_end(&mut bytes)?;
        let text = text_range(&bytes)?;
        let fields = parse(&String::from_utf8_lossy(&bytes[text.clone()]))?;
        let invalid = |key| damaged(format!("the header has no valid `{key}`"));
        let dim = |dim: &Value| dim.as_u64()?.try_into().ok();
        let dims: Option<Vec<_>> =
            fields["shape"].as_array().and_then(|dims| dims.iter().map(dim).collect());
        let shape = Shape::new(&dims.ok_or_else(|| invalid("shape"))?)
            .map_err(|error| damaged(format!("the header's shape {error}")))?;
        Ok(Self {
            shape,
            fortran: fields["fortran_order"].as_bool().ok_or_else(|| invalid("fortran_order"))?,
            element: Stored::new(fields["descr"].as_str().ok_or_else(|| invalid("descr"))?)?,
            offset: text.end as u64,
        })
    }

    /// An array with no axes is one row.
    pub fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_shape(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }
}

fn text_range(bytes: &[u8]) -> Result<Range<usize>> {
    let (start, len) = match bytes.strip_prefix(MAGIC) {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
        Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        Some(&[version @ (0 | 4..), ..]) => {
            return Err(damaged(format!("unknown .npy version {version}")));
        }
        Some(_) => return Err(damaged("truncated in the header")),
        None if MAGIC.starts_with(bytes) => return Err(damaged("truncated in the header")),
        None if bytes.starts_with(b"PK") => {
            return Err(damaged(
                "this is a zip file, such as .npz; save one array with `numpy.save`",
            ));
        }
        None => return Err(damaged("not a .npy file")),
    };
    if len > MAX_HEADER - start {
        return Err(damaged(format!("the header claims {len} bytes; the limit is {MAX_HEADER}")));
    }
    if start + len > bytes.len() {
        return Err(damaged("truncated in the header"));
    }
    Ok(start..start + len)
}

/// For plain arrays, the header's Python differs from JSON only in spelling. The crates that parse
/// Python's literals need a C compiler.
fn parse(python: &str) -> Result<Value> {
    if python.matches(['{', '(', '[']).count() > 2 {
        return Err(unsupported("records"));
    }
    let mut json = String::new();
    for character in python.replace("True", "true").replace("False", "false").chars() {
        // Python 2 writes a long integer as `10L`, and a Unicode string as `u'..'`.
        if character == 'L' && json.ends_with(|last: char| last.is_ascii_digit()) {
            json.push(' ');
            continue;
        }
        if character == '\''
            && json.strip_suffix('u').is_some_and(|rest| rest.ends_with([' ', '{']))
        {
            json.pop();
        }
        if matches!(character, ')' | '}') {
            let trimmed = json.trim_end();
            json.truncate(trimmed.strip_suffix(',').unwrap_or(trimmed).len());
        }
        json.push(match character {
            '\'' => '"',
            '(' => '[',
            ')' => ']',
            other => other,
        });
    }
    serde_json::from_str(&json)
        .map_err(|_| damaged("the header is not a dictionary of a dtype, an order and a shape"))
}

fn unsupported(what: &str) -> Error {
    let message =
        format!("it holds {what}, not plain real numbers; save it with `astype('float32')`");
    Error::new(ErrorKind::Unsupported, message)
}

impl Stored {
    /// From NumPy's name for it, such as `<f4`.
    fn new(name: &str) -> Result<Self> {
        let unknown = || unsupported(&format!("the dtype {name:?}"));
        let (order, code, width) = match *name.as_bytes() {
            [order @ (b'<' | b'>'), code, digit @ b'1'..=b'8']
            | [order @ b'|', code, digit @ b'1'] => (order, code, usize::from(digit - b'0')),
            _ => return Err(unknown()),
        };
        let kind = match (code, width) {
            (b'b', 1) => Kind::Bool,
            (b'f', 2 | 4 | 8) => Kind::Float,
            (b'i', 1 | 2 | 4 | 8) => Kind::Int,
            (b'u', 1 | 2 | 4 | 8) => Kind::Uint,
            _ => return Err(unknown()),
        };
        Ok(Self { kind, width, big_endian: order == b'>' })
    }

    /// What models take for such values.
    pub fn usual_dtype(self) -> DType {
        match (self.kind, self.width) {
            (Kind::Float, _) => DType::F32,
            (Kind::Bool | Kind::Uint, 1) => DType::U8,
            _ => DType::I32,
        }
    }

    /// Whether its bytes are already those of `dtype`.
    pub fn is(self, dtype: DType) -> bool {
        let kind = match dtype {
            DType::I32 | DType::I8 => Kind::Int,
            DType::U8 => Kind::Uint,
            _ => Kind::Float,
        };
        (self.kind, self.width * 8, self.big_endian) == (kind, dtype.bits(), false)
    }

    pub fn decode(self, bytes: &[u8]) -> f64 {
        let push = |bits: u64, &byte: &u8| bits << 8 | u64::from(byte);
        let bits =
            if self.big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) };
        let spare = 64 - 8 * self.width;
        match (self.kind, self.width) {
            (Kind::Float, 2) => f16::from_bits(bits as u16).to_f64(),
            (Kind::Float, 4) => f32::from_bits(bits as u32).into(),
            (Kind::Float, _) => f64::from_bits(bits),
            (Kind::Int, _) => ((bits << spare) as i64 >> spare) as f64,
            _ => bits as f64,
        }
    }
}
