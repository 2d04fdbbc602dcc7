//! Loads the weights that Larq Zoo saves.

use std::path::Path;

use bitgrad_autograd::{Error, ErrorKind, Result, Role, Tensor, Var, Vars};

use crate::Built;

impl Built {
    /// Loads a weights-only `.h5` file of Larq Zoo's, such as its pretrained ones. A network
    /// without its top also takes a file that has one.
    ///
    /// # Errors
    /// If the file cannot be read, or is another network's. `vars` is then as it was.
    pub fn load_weights(&self, vars: &mut Vars, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let layers = bitgrad_import::Import::new(path).read_weights()?;
        let saved: Vec<_> = layers.iter().flat_map(|layer| layer.weights()).cloned().collect();
        let mut loaded = vars.clone();
        self.assign(&mut loaded, &saved).map_err(|error| error.context(path.display()))?;
        *vars = loaded;
        Ok(())
    }

    fn assign(&self, vars: &mut Vars, mut saved: &[(String, Tensor)]) -> Result<()> {
        let own = self.variables(vars);
        for var in &own {
            vars.set(var, &self.take(var, &mut saved)?)?;
        }
        let Some((name, last)) = saved.last() else { return Ok(()) };
        if self.output_shape().len() == 1 || last.rank() == 0 {
            return Err(self.misfit(format!("nothing is left to take `{name}`")));
        }
        // What is left must be the top, or this is a longer network's file.
        let mut scratch = Vars::new(vars.device(), 0);
        let whole =
            self.architecture().build(scratch.scope(self.path()), self.input_shape(), last.dim(-1));
        let top = whole.variables(&scratch).len().saturating_sub(own.len());
        if top != saved.len() {
            return Err(
                self.misfit(format!("its last {} weights are not the top's {top}", saved.len()))
            );
        }
        Ok(())
    }

    fn variables(&self, vars: &Vars) -> Vec<Var> {
        let is_own = |var: &&Var| {
            var.is_under(self.path()) && matches!(var.role(), Role::Param | Role::State)
        };
        vars.iter().map(|(var, _)| var).filter(is_own).cloned().collect()
    }

    /// Files list weights in the order in which the variables are made.
    fn take(&self, var: &Var, saved: &mut &[(String, Tensor)]) -> Result<Tensor> {
        let Some((name, first)) = saved.first() else {
            let advice = if var.is_under(&format!("{}/top", self.path())) {
                "; it has no top, so use `build_without_top`"
            } else {
                ""
            };
            return Err(self.misfit(format!("it ends before `{}`{advice}", var.path())));
        };
        // Larq Zoo builds a grouped convolution from one layer for each group.
        let parts = match (var.shape(), first.shape()) {
            ([_, _, _, outputs], [_, _, _, each @ (1..)]) => (outputs / each).max(1),
            _ => 1,
        };
        let parts = saved
            .split_off(..parts)
            .filter(|parts| parts.iter().all(|(_, part)| part.shape() == first.shape()));
        let joined = parts.map(|parts| {
            if parts.len() == 1 {
                first.clone()
            } else {
                Tensor::concat(&parts.iter().map(|(_, part)| part).collect::<Vec<_>>(), -1)
            }
        });
        joined.filter(|joined| joined.shape() == var.shape()).ok_or_else(|| {
            self.misfit(format!(
                "its `{name}` is {:?}, but `{}` is {:?}",
                first.shape(),
                var.path(),
                var.shape()
            ))
        })
    }

    fn misfit(&self, why: String) -> Error {
        Error::new(
            ErrorKind::Mismatch,
            format!("the weights do not fit this {}: {why}", self.architecture()),
        )
    }
}
