//! Loading a PyTorch `state_dict`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use bitgrad_autograd::{DType, Error, ErrorKind, Result, Role, Tensor, Var, Vars, try_ops};
use bitgrad_data::Safetensors;

/// PyTorch's names for the tensors of a layer, and the variables that each can be.
const LEAVES: [(&str, &[&str]); 4] = [
    ("weight", &["kernel", "depthwise_kernel", "gamma", "alpha", "embeddings"]),
    ("bias", &["beta"]),
    ("running_mean", &["moving_mean"]),
    ("running_var", &["moving_variance"]),
];

/// Loads a PyTorch `state_dict` from a `.safetensors` file into a model of the same architecture.
///
/// Dots become slashes, so `layer1.0.conv1.weight` goes to the layer at `PATH/layer1/0/conv1`. Which
/// variables that has says what the tensor is, and so how its axes are reordered. A tensor whose
/// name is a variable's own, as in a layer of yours, is copied as it is.
///
/// ```no_run
/// # use {bitgrad_autograd::*, bitgrad_train::TorchWeights};
/// # let mut vars = Vars::new(Device::best(), 0);
/// TorchWeights::new("model.safetensors")
///     .rename("downsample.0", "shortcut.conv")
///     .skip("fc")
///     .keep("head")
///     .load(&mut vars, "net")?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "the weights are loaded by `load`"]
pub struct TorchWeights {
    file: PathBuf,
    renames: Vec<[String; 2]>,
    skipped: Vec<String>,
    kept: Vec<String>,
    flattened: Vec<(String, usize)>,
}

/// A tensor of the file, and where it goes.
struct Pair<'f> {
    name: &'f str,
    var: Var,
    /// Whether it is called `weight` after the renames, and so has PyTorch's layout.
    is_weight: bool,
}

impl TorchWeights {
    /// From a file that `safetensors.torch.save_file` wrote, as are those of Hugging Face's models.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        let (renames, skipped, kept, flattened) = Default::default();
        Self { file: file.into(), renames, skipped, kept, flattened }
    }

    /// Replaces a run of whole parts wherever a name has it: `conv1` is in `layer1.0.conv1.weight`,
    /// but not in `conv10.weight`. An empty `to` removes the run. Renames apply in order.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.renames.push([from, to].map(enclosed));
        self
    }

    /// Leaves out the file's tensors whose names, before any renaming, have this run of parts.
    pub fn skip(mut self, name: &str) -> Self {
        self.skipped.push(enclosed(name));
        self
    }

    /// Lets the variables whose paths have this run of parts keep their values: a new head, or every
    /// `input_quantizer`.
    pub fn keep(mut self, path: &str) -> Self {
        self.kept.push(enclosed(path));
        self
    }

    /// Says that the linear layer of this name in the file takes a flattened map of so many
    /// channels. PyTorch flattens channels first, so its inputs are in another order, which no shape shows.
    pub fn after_flatten(mut self, layer: &str, channels: usize) -> Self {
        self.flattened.push((enclosed(&format!("{layer}.weight")), channels));
        self
    }

    /// Sets the parameters and statistics below `path`.
    ///
    /// # Errors
    /// If the file cannot be read; a tensor has no variable, or a variable no tensor; their shapes
    /// differ; or one of these settings matches nothing. `vars` is then as it was.
    pub fn load(&self, vars: &mut Vars, path: &str) -> Result<()> {
        vars.check()?;
        let file = Safetensors::open(&self.file)?;
        let in_file = |error: Error| error.context(self.file.display());
        let mut loaded = vars.clone();
        for pair in self.pairs(&file, vars, path).map_err(in_file)? {
            let value = self.converted(&pair, &file.get(pair.name)?).map_err(in_file)?;
            loaded.set(&pair.var, &value)?;
        }
        *vars = loaded;
        Ok(())
    }

    /// The variable of each tensor that is used.
    fn pairs<'f>(&self, file: &'f Safetensors, vars: &Vars, path: &str) -> Result<Vec<Pair<'f>>> {
        let mut names: Vec<_> = file.names().map(|name| (name, enclosed(name))).collect();
        for (layer, _) in &self.flattened {
            require(names.iter().any(|(_, name)| name == layer), "tensor", layer)?;
        }
        for part in &self.skipped {
            require(file.names().any(|name| enclosed(name).contains(part)), "tensor", part)?;
            names.retain(|(_, name)| !name.contains(part));
        }
        names.retain(|(_, name)| !name.ends_with("/num_batches_tracked/"));
        for [from, to] in &self.renames {
            require(names.iter().any(|(_, name)| name.contains(from)), "tensor", from)?;
            names.iter_mut().for_each(|(_, name)| *name = replaced(name, from, to));
        }

        let (mut open, prefix) = (BTreeMap::new(), enclosed(path).len() - 1);
        for (var, _) in vars.iter().filter(|(var, _)| var.is_under(path)) {
            if matches!(var.role(), Role::Param | Role::State) {
                open.insert(format!("/{}/", var.path())[prefix..].to_owned(), var);
            }
        }
        require(!open.is_empty(), "variable", path)?;
        for part in &self.kept {
            require(open.keys().any(|path| path.contains(part)), "variable", part)?;
        }
        open.retain(|path, _| !self.kept.iter().any(|part| path.contains(part)));

        let (mut pairs, mut problems, mut taken) = (Vec::new(), Vec::new(), HashMap::new());
        for (name, renamed) in names {
            let Some(var) = candidates(&renamed).find_map(|path| open.get(&path).copied()) else {
                let place = format!("{}{renamed}", path.trim_end_matches('/'));
                let place = place.trim_matches('/');
                problems
                    .push(format!("`{name}` has no variable at `{place}`: `rename` or `skip` it"));
                continue;
            };
            if let Some(other) = taken.insert(var, name) {
                problems.push(format!("`{other}` and `{name}` both go to `{}`", var.path()));
            }
            pairs.push(Pair { name, var: var.clone(), is_weight: renamed.ends_with("/weight/") });
        }
        let unset = open.values().filter(|var| !taken.contains_key(**var));
        let unset: Vec<_> =
            unset.map(|var| format!("`{}` has no tensor: `keep` it", var.path())).collect();
        let firsts: Vec<_> =
            [&problems, &unset].iter().filter_map(|all| all.first()).cloned().collect();
        match problems.len() + unset.len() - firsts.len() {
            _ if firsts.is_empty() => Ok(pairs),
            0 => Err(mismatch(firsts.join("; "))),
            more => Err(mismatch(format!("{}; and {more} more do not match", firsts.join("; ")))),
        }
    }

    fn converted(&self, pair: &Pair<'_>, saved: &Tensor) -> Result<Tensor> {
        let &Pair { name, ref var, is_weight } = pair;
        let (theirs, leaf) = (enclosed(name), var.path().rsplit('/').next().unwrap_or_default());
        let channels =
            self.flattened.iter().find(|(layer, _)| *layer == theirs).map(|&(_, count)| count);
        let value = match (leaf, saved.shape(), channels) {
            _ if !saved.dtype().is_float() => {
                return Err(mismatch(format!("`{name}` is {}, and not of floats", saved.dtype())));
            }
            ("kernel", &[outputs, inputs], Some(channels @ 1..))
                if inputs.is_multiple_of(channels) =>
            {
                let maps = [outputs, channels, inputs / channels];
                try_ops(|| saved.reshape(maps).permute([2, 1, 0]).reshape([inputs, outputs]))?
            }
            (_, shape, Some(channels)) => {
                let message = format!(
                    "`{name}` is {shape:?}, so it takes no flattened map of {channels} channels"
                );
                return Err(mismatch(message));
            }
            // A transposed convolution has its two channel axes the other way round on both sides.
            ("kernel", [_, _, ..], _) if is_weight => try_ops(|| taps_first(saved))?,
            ("depthwise_kernel", &[outputs, 1, rows, columns], _)
                if is_weight
                    && var.shape().starts_with(&[rows, columns])
                    && outputs == var.shape()[2..].iter().product::<usize>() =>
            {
                try_ops(|| taps_first(saved).reshape(var.shape()))?
            }
            ("alpha", &[slopes], _)
                if var.shape().ends_with(&[slopes])
                    && slopes == var.shape().iter().product::<usize>() =>
            {
                try_ops(|| saved.reshape(var.shape()))?
            }
            _ => saved.clone(),
        };
        if value.shape() != var.shape() {
            let (saved, path, own) = (saved.shape(), var.path(), var.shape());
            return Err(mismatch(format!(
                "`{name}` is {saved:?}, which does not fit `{path}` of {own:?}"
            )));
        }
        try_ops(|| value.cast(DType::F32))
    }
}

/// From `[outputs, inputs, taps..]` to `[taps.., inputs, outputs]`.
fn taps_first(weight: &Tensor) -> Tensor {
    weight.permute((2..weight.rank()).chain([1, 0]).collect::<Vec<_>>())
}

/// With a slash on both sides of every part, so that a search finds whole parts only.
fn enclosed(name: &str) -> String {
    let parts = name.split(['.', '/']).filter(|part| !part.is_empty());
    parts.fold("/".into(), |path, part| path + part + "/")
}

/// Unlike in `str::replace`, two runs may share the slash between them.
fn replaced(mut name: &str, from: &str, to: &str) -> String {
    let mut new = String::new();
    while let Some(start) = name.find(from).filter(|_| from.len() > 1) {
        new.extend([&name[..start], &to[..to.len() - 1]]);
        name = &name[start + from.len() - 1..];
    }
    new + name
}

/// The paths of the variables that a tensor can be, its own first.
fn candidates(name: &str) -> impl Iterator<Item = String> {
    let (layer, leaf) = name.trim_end_matches('/').rsplit_once('/').unwrap_or_default();
    let ours =
        LEAVES.into_iter().filter(move |(theirs, _)| *theirs == leaf).flat_map(|(_, ours)| ours);
    [leaf].into_iter().chain(ours.copied()).map(move |leaf| format!("{layer}/{leaf}/"))
}

fn require(is_found: bool, kind: &str, name: &str) -> Result<()> {
    let shown = name.trim_matches('/').replace('/', if kind == "tensor" { "." } else { "/" });
    if is_found { Ok(()) } else { Err(mismatch(format!("no {kind} matches `{shown}`"))) }
}

fn mismatch(message: String) -> Error {
    Error::new(ErrorKind::Mismatch, message)
}
