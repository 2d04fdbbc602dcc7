//! Which lost lines of the listing `CHANGELOG.md` accounts for.

/// What the newest section of the changelog has between backticks.
pub struct Changelog<'a>(Vec<&'a str>);

impl<'a> Changelog<'a> {
    pub fn new(text: &'a str) -> Self {
        let newest = text.split("\n## ").nth(1).unwrap_or_default();
        Self(newest.split('`').skip(1).step_by(2).collect())
    }

    /// The lost lines that it does not name. An item that it names takes its members with it.
    pub fn unnamed<'l>(&self, lost: &[&'l str]) -> Vec<&'l str> {
        let is_named = |line: &str| subjects(line).iter().all(|subject| self.names(subject));
        let items = lost.iter().filter(|line| !line.starts_with("impl") && is_named(line));
        let gone: Vec<&str> = items.flat_map(|line| subjects(line)).collect();
        let is_gone = |path: &&str| {
            let mut inside = gone.iter().filter_map(|item| path.strip_prefix(item));
            inside.any(|rest| rest.is_empty() || rest.starts_with("::"))
        };
        let is_unnamed = |line: &&str| !is_named(line) && !subjects(line).iter().any(is_gone);
        lost.iter().copied().filter(is_unnamed).collect()
    }

    /// `Tensor::div` and `bitgrad::Tensor::div` name one item.
    fn names(&self, path: &str) -> bool {
        let mut before = self.0.iter().filter_map(|name| path.strip_suffix(name));
        before.any(|before| before.is_empty() || before.ends_with("::"))
    }
}

/// What a line is about: an item, a flag or a feature, or an impl's trait and type.
fn subjects(line: &str) -> Vec<&str> {
    // Generics and parameters are about other things.
    let (mut words, mut depth, mut start) = (Vec::new(), 0, 0);
    for (at, letter) in line.char_indices().chain([(line.len(), ' ')]) {
        let closes = ">)]".contains(letter) && !line[..at].ends_with('-');
        if closes || "<([ ".contains(letter) {
            words.extend(Some(line[start..at].trim_matches(['&', ':'])).filter(|_| depth == 0));
            start = at + 1;
        }
        depth += i32::from("<([".contains(letter)) - i32::from(closes);
    }
    words.retain(|word| !word.is_empty());
    let flag = words.iter().find(|word| word.starts_with('-') && word.len() > 1 && **word != "->");
    match words[..] {
        ["impl", implemented, "for", ty, ..] => vec![implemented, ty],
        ["bitgrad", ..] if flag.is_some() => flag.into_iter().copied().collect(),
        _ => words
            .iter()
            .find(|word| word.contains("::"))
            .or(words.last())
            .into_iter()
            .copied()
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_newest_section_names_may_go() {
        let changelog = Changelog::new(
            "# Changelog\n\n## Next\n\n`Tensor::div` of a `Tensor`, `Old`, `Rem`, `--fast` and `gzip`.\n\n## 0.1\n\n`Tensor::max`\n",
        );
        let named = [
            "pub fn bitgrad::Tensor::div<T: bitgrad::Operand>(&self, T) -> bitgrad::Tensor",
            "#[non_exhaustive] pub struct bitgrad::layers::Old",
            "pub fn bitgrad::layers::Old::new() -> Self [needs a feature]",
            "impl core::marker::Send for bitgrad::layers::Old",
            "impl<F: core::ops::function::Fn(u64) -> f32> core::ops::arith::Rem<F> for &bitgrad::Tensor",
            "bitgrad run: --fast <N>",
            "default feature gzip",
        ];
        let unnamed = [
            "pub fn bitgrad::Tensor::max(&self) -> bitgrad::layers::Old",
            "pub fn bitgrad::Tensor::floor_div(&self) -> Self",
            "pub struct bitgrad::layers::Older",
            "impl core::clone::Clone for bitgrad::Tensor",
            "bitgrad run: --faster",
            "feature cuda",
        ];
        assert_eq!(changelog.unnamed(&[&named[..], &unnamed].concat()), unnamed);
    }
}
