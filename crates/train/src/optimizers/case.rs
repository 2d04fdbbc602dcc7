use std::collections::{HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use bitgrad_autograd::internal::{each_gradient, gradients_of};
use bitgrad_autograd::{Cx, Error, ErrorKind, Result, Var, Vars};

use super::{Matched, Optimizer, OptimizerState};

/// Different optimizers for different parameters. A parameter that is in no case, or in two, fails
/// the step.
///
/// ```
/// # use {bitgrad_autograd::*, bitgrad_train::optimizers::*};
/// # let mut vars = Vars::new(Device::best(), 0);
/// # vars.scope("net").var("kernel", [3]).quantized(1, |_, w| w.less(0.0)).param();
/// # vars.scope("net").var("bias", [3]).param();
/// let params = vars.params("net");
/// let (binary, float): (Vec<_>, Vec<_>) = params.iter().cloned().partition(Var::is_binary);
/// let optimizer = CaseOptimizer::new(&mut vars, &params)
///     .case(Bop::new(&mut vars, &binary).gamma(1e-3))
///     .case(Adam::new(&mut vars, &float, 1e-2));
/// # vars.check()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct CaseOptimizer {
    state: OptimizerState,
    cases: Vec<Arc<dyn Optimizer>>,
}

impl CaseOptimizer {
    /// For these parameters, which its cases must share out between them.
    #[track_caller]
    pub fn new(vars: &mut Vars, params: &[Var]) -> Self {
        Self { state: OptimizerState::new(vars, "case", params), cases: Vec::new() }
    }

    /// Adds an optimizer for some of the parameters.
    #[must_use]
    pub fn case(mut self, optimizer: impl Optimizer + 'static) -> Self {
        self.cases.push(Arc::new(optimizer));
        self
    }

    fn check(&self) -> Result<()> {
        let claimed = || self.cases.iter().flat_map(|case| case.params());
        let own: HashSet<&Var> = self.params().iter().collect();
        let mut claims = HashMap::new();
        claimed().for_each(|param| *claims.entry(param).or_default() += 1);
        for param in self.params().iter().chain(claimed()) {
            let problem = match claims.get(param).copied().unwrap_or(0) {
                0 => "is in none of the cases; add a case for it, or leave it out",
                1 if own.contains(param) => continue,
                1 => "is in a case, but not among the parameters of the `CaseOptimizer`",
                _ => "is in more than one case",
            };
            return Err(Error::new(ErrorKind::Usage, format!("`{}` {problem}", param.path())));
        }
        Ok(())
    }
}

impl Optimizer for CaseOptimizer {
    fn state(&self) -> &OptimizerState {
        &self.state
    }

    fn apply(&self, cx: &Cx, gradients: &Matched) {
        if let Err(error) = self.check() {
            return drop(cx.fail(error));
        }
        for case in &self.cases {
            let params: HashSet<&Var> = case.params().iter().collect();
            let each = each_gradient(gradients.as_gradients()).iter();
            case.update(cx, &gradients_of(each.filter(|g| params.contains(g.param())).cloned()));
        }
    }
}

impl fmt::Debug for CaseOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cases: Vec<_> = self.cases.iter().map(|case| case.state()).collect();
        f.debug_tuple("CaseOptimizer").field(&cases).finish()
    }
}
