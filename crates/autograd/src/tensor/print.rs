//! Tensors as text, as NumPy 2 prints arrays with its default options.

use std::fmt;

use super::Content;
use super::promotion::rounded;
use crate::{DType, Tensor};

/// A tensor with more elements shows only the ends of its axes.
const MOST_ELEMENTS: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
/// The most digits behind the point.
const DECIMALS: usize = 8;

/// The dtype and shape, and then the values with commas, as NumPy's `repr` has them.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = format!("{} ", self.ty);
        write!(f, "{prefix}{}", self.text(",", prefix.len(), f.precision()))
    }
}

/// As NumPy's `print`: aligned rows, and only the ends of each axis beyond 1000 elements. A precision,
/// as in `{:.2}`, fixes the digits behind the point.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self.text("", 0, f.precision());
        match (self.rank(), text.strip_prefix('-')) {
            (0, Some(size)) => f.pad_integral(false, "", size),
            (0, None) => f.pad_integral(true, "", &text),
            _ => f.write_str(&text),
        }
    }
}

impl Tensor {
    fn text(&self, comma: &str, indent: usize, precision: Option<usize>) -> String {
        match self.content {
            Content::Symbol(_) => return "(being captured; print it with `cx.inspect`)".into(),
            Content::Poisoned => return "(its step has failed)".into(),
            Content::PerStep(..) => return "(inside a scan; make it an output to see it)".into(),
            Content::Discarded => return "(discarded until the backward pass)".into(),
            Content::Stored(_) if self.elements() == 0 => return "[]".into(),
            Content::Stored(_) => {}
        }
        let is_cut = |&size: &usize| self.elements() > MOST_ELEMENTS && size > 2 * EDGE;
        let cut: Vec<bool> = self.dims().iter().map(is_cut).collect();
        let mut shown = self.bare();
        for (axis, &size) in self.dims().iter().enumerate().filter(|(axis, _)| cut[*axis]) {
            shown =
                Self::concat(&[shown.slice(axis, ..EDGE), shown.slice(axis, size - EDGE..)], axis);
        }
        let (values, dtype) = (shown.to_vec::<f64>(), self.dtype());
        if self.rank() == 0 {
            return single(dtype, values[0], precision);
        }
        let words = match dtype {
            _ if dtype.is_float() => floats(dtype, &values, precision),
            DType::Bool => {
                values.iter().map(|&x| format!("{:>5}", single(dtype, x, None))).collect()
            }
            _ => values.iter().map(f64::to_string).collect(),
        };
        let width = words.iter().map(String::len).max().unwrap_or(0);
        let words: Vec<String> = words.iter().map(|word| format!("{word:>width$}")).collect();
        Layout { shape: shown.dims(), cut: &cut, comma, indent }.block(&words, 0)
    }
}

struct Layout<'a> {
    shape: &'a [usize],
    /// Whether each axis has lost its middle.
    cut: &'a [bool],
    comma: &'a str,
    /// The columns in front of the first bracket.
    indent: usize,
}

impl Layout<'_> {
    fn block(&self, words: &[String], axis: usize) -> String {
        let inner_axes = self.shape.len() - axis - 1;
        let mut items: Vec<String> = match inner_axes {
            0 => words.to_vec(),
            _ => words
                .chunks(words.len() / self.shape[axis])
                .map(|it| self.block(it, axis + 1))
                .collect(),
        };
        if self.cut[axis] {
            items.insert(EDGE, "...".into());
        }
        let (margin, comma) = (" ".repeat(self.indent + axis + 1), self.comma);
        if inner_axes > 0 {
            return format!(
                "[{}]",
                items.join(&format!("{comma}{}{margin}", "\n".repeat(inner_axes)))
            );
        }
        let (mut text, mut column) = (format!("[{}", items[0]), margin.len() + items[0].len());
        for item in &items[1..] {
            text += comma;
            column += comma.len() + 1 + item.len();
            // Each axis needs room for its closing bracket.
            if column + self.shape.len() > LINE_WIDTH {
                text = format!("{}\n{margin}{item}", text.trim_end());
                column = margin.len() + item.len();
            } else {
                text = format!("{text} {item}");
            }
        }
        text + "]"
    }
}

/// The value of a tensor without axes.
fn single(dtype: DType, x: f64, precision: Option<usize>) -> String {
    let is_plain = x == 0.0 || (1e-4..exponent_from(dtype, 1e16)).contains(&x.abs());
    match precision {
        _ if dtype == DType::Bool => if x == 0.0 { "False" } else { "True" }.into(),
        _ if !x.is_finite() || !dtype.is_float() => x.to_string().to_lowercase(),
        Some(decimals) => format!("{x:.decimals$}"),
        None if is_plain => format!("{:?}", shortest(dtype, x)),
        None => with_wide_exponent(&format!("{:e}", shortest(dtype, x)), 2),
    }
}

/// All in one notation, and padded on the right so that their points line up.
fn floats(dtype: DType, values: &[f64], precision: Option<usize>) -> Vec<String> {
    let finite = || values.iter().copied().filter(|x| x.is_finite());
    let sizes = || finite().map(f64::abs).filter(|&size| size > 0.0);
    let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let has_exponent = most >= exponent_from(dtype, 1e8)
        || least < rounded(dtype, 1e-4)
        || rounded(dtype, most / least) > 1e3;
    let written = |x: f64, decimals: usize| match (has_exponent, decimals) {
        (true, 0) => format!("{x:.0e}").replace('e', ".e"),
        (true, _) => format!("{x:.decimals$e}"),
        (false, 0) => format!("{x:.0}."),
        (false, _) => format!("{x:.decimals$}"),
    };
    let decimals = |x: f64| {
        let short = shortest(dtype, x);
        let own =
            fraction(&if has_exponent { format!("{short:e}") } else { short.to_string() }).len();
        let cut = || fraction(&written(x, DECIMALS)).trim_end_matches('0').len();
        precision.unwrap_or_else(|| if own > DECIMALS { cut() } else { own })
    };
    let most_decimals = finite().map(decimals).max().unwrap_or(0);
    let digits = |x| written(x, most_decimals).rsplit(['e', '-']).next().map_or(0, str::len);
    let exponent_digits = finite().map(digits).fold(2, usize::max);
    let word = |&x: &f64| {
        if !x.is_finite() {
            return single(dtype, x, None);
        }
        let (own, short) = (decimals(x), shortest(dtype, x));
        let shown = if has_exponent { most_decimals } else { own };
        // The shortest digits need not be the nearest ones of their length.
        let is_short = precision.is_none() && written(short, shown).parse() == Ok(short);
        let text = written(if is_short && shown == own { short } else { x }, shown);
        match has_exponent {
            true => with_wide_exponent(&text, exponent_digits),
            false => text + &" ".repeat(most_decimals - own),
        }
    };
    values.iter().map(word).collect()
}

/// The magnitude from which a type is written with an exponent.
fn exponent_from(dtype: DType, of_f64: f64) -> f64 {
    match dtype.bits() {
        16 => 1e3,
        32 => 1e6,
        _ => of_f64,
    }
}

/// The number with the fewest digits that `dtype` rounds to `x`.
fn shortest(dtype: DType, x: f64) -> f64 {
    let read = |text: String| text.parse().unwrap_or(x);
    match dtype {
        DType::F64 => x,
        DType::F32 => {
            // Of two that are equally near, Rust takes the larger, and NumPy the even one.
            let short = format!("{:e}", x as f32);
            let even = read(format!("{x:.*e}", fraction(&short).len()));
            if rounded(dtype, even) == x { even } else { read(short) }
        }
        _ => {
            let mut candidates = (0..DECIMALS).map(|decimals| read(format!("{x:.decimals$e}")));
            candidates.find(|&short| rounded(dtype, short) == x).unwrap_or(x)
        }
    }
}

/// The digits behind the point.
fn fraction(number: &str) -> &str {
    number.split_once('.').and_then(|(_, rest)| rest.split('e').next()).unwrap_or("")
}

/// `1.5e3` as `1.5e+03`.
fn with_wide_exponent(number: &str, digits: usize) -> String {
    let (mantissa, exponent) = number.split_once('e').unwrap_or((number, "0"));
    let (sign, size) = exponent.strip_prefix('-').map_or(('+', exponent), |size| ('-', size));
    format!("{mantissa}e{sign}{size:0>digits$}")
}
