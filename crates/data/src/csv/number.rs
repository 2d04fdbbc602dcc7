//! Numbers as people write them.

const MISSING: [&str; 7] = ["", "na", "n/a", "#n/a", "nan", "null", "none"];
/// Besides the point or comma that is not the decimal mark. A plain space divides cells.
const BETWEEN_THOUSANDS: [char; 4] = ['\u{a0}', '\u{202f}', '\'', '’'];

pub(super) fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub(super) fn is_number(cell: &str) -> bool {
    parse(cell, '.').is_some() || parse(cell, ',').is_some()
}

/// The decimal mark, if the cell is a number with that one and not with the other.
pub(super) fn proven_mark(cell: &str) -> Option<char> {
    match (parse(cell, '.'), parse(cell, ',')) {
        (Some(_), None) => Some('.'),
        (None, Some(_)) => Some(','),
        _ => None,
    }
}

/// The number, given the decimal mark. Thousands may be grouped, strictly in threes.
pub(super) fn parse(cell: &str, mark: char) -> Option<f64> {
    if (mark == '.' || !cell.contains('.'))
        && let Ok(value) = cell.parse::<f64>()
    {
        return Some(value).filter(|value| !value.is_nan());
    }
    let other = if mark == '.' { ',' } else { '.' };
    let cell = cell.replace('−', "-");
    let (sign, unsigned) = cell.split_at(cell.starts_with(['-', '+']).into());
    let (whole, fraction) = unsigned.split_once(mark).unzip();
    let whole = whole.unwrap_or(unsigned);
    let groups: Vec<_> = whole.split(|c| c == other || BETWEEN_THOUSANDS.contains(&c)).collect();
    if let [first, rest @ ..] = &groups[..]
        && !rest.is_empty()
    {
        let digits = groups.iter().all(|group| group.bytes().all(|byte| byte.is_ascii_digit()));
        let leads = (1..=3).contains(&first.len()) && !first.starts_with('0');
        if !(digits && leads && rest.iter().all(|group| group.len() == 3)) {
            return None;
        }
    }
    let point = if fraction.is_some() { "." } else { "" };
    let plain = [sign, &groups.concat(), point, fraction.unwrap_or("")].concat();
    plain.parse().ok().filter(|value: &f64| !value.is_nan())
}
