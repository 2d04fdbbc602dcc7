//! The walk back along the tape.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bitgrad_ir::{Origin, Type};

use super::{Entry, Joint, JointRequest, Pullback, Role, Slot};
use crate::accumulate::{Accumulator, Share};
use crate::audit::{Flow, Mark};
use crate::rematerialize::Rematerialized;
use crate::session::Session;
use crate::{DType, Error, ErrorKind, Tensor};

impl Session {
    /// The gradient at each of `inputs`, given `seed` at `output`; `None` where there is no path.
    ///
    /// With `taped`, the ops that compute them are on the tape too.
    pub fn backward(
        self: &Arc<Self>,
        output: &Tensor,
        seed: Tensor,
        inputs: &[Slot],
        taped: bool,
    ) -> Vec<Option<Tensor>> {
        self.backward_unless(output, seed, inputs, taped, &mut |_, _| false)
    }

    /// [`backward`](Self::backward), without the gradients that `takes` has taken before they were
    /// added up.
    pub fn backward_unless(
        self: &Arc<Self>,
        output: &Tensor,
        seed: Tensor,
        inputs: &[Slot],
        taped: bool,
        takes: &mut dyn FnMut(Slot, &mut Accumulator) -> bool,
    ) -> Vec<Option<Tensor>> {
        let Some(last) = output.live_slot() else { return vec![None; inputs.len()] };
        let _pass = crate::fusion::fused();
        let leads = self.state().tape.leading_to(inputs, last);
        let mut found: HashMap<Slot, Option<Tensor>> =
            inputs.iter().map(|&input| (input, None)).collect();
        let mut start = Accumulator::new(seed.ty);
        start.add(seed.clone().in_session(Some(self.clone())).into());
        let arrived = &mut |slot, mut shares: Accumulator| {
            let gradient = (!takes(slot, &mut shares)).then(|| shares.finish());
            found.entry(slot).and_modify(|input| input.clone_from(&gradient));
            gradient
        };
        self.walk(BTreeMap::from([(last, start)]), &leads, taped, arrived);
        let reached = || inputs.iter().map(|&input| (input, found[&input].clone()));
        self.mark(|| Mark::Gradients(self.flow(last, &seed, reached().collect())));
        reached().map(|(_, gradient)| gradient).collect()
    }

    /// Carries the gradients of a scan's step to its `inputs`, and to the tensors from around it.
    pub fn backward_in_body(
        self: &Arc<Self>,
        seeds: Vec<(Slot, Tensor)>,
        inputs: &BTreeSet<Slot>,
        is_needed: &dyn Fn(Slot) -> bool,
        taped: bool,
    ) -> BTreeMap<Slot, Tensor> {
        let is_inside = |slot: Slot| self.state().tape.entries[slot].is_per_step;
        let leads = |slot| is_inside(slot) || is_needed(slot);
        let (mut gradients, mut found) = (BTreeMap::new(), BTreeMap::new());
        for (slot, seed) in seeds.into_iter().filter(|it| leads(it.0)) {
            self.add_share(&mut gradients, slot, seed.into());
        }
        self.walk(gradients, &leads, taped, &mut |slot, shares| {
            let (gradient, ends) = (shares.finish(), inputs.contains(&slot) || !is_inside(slot));
            found.extend(ends.then(|| (slot, gradient.clone())));
            (!ends).then_some(gradient)
        });
        found
    }

    /// Carries gradients back to the slots that `leads` accepts. `arrived` gets all shares of each,
    /// and gives their sum if it goes further.
    fn walk(
        self: &Arc<Self>,
        mut gradients: BTreeMap<Slot, Accumulator>,
        leads: &dyn Fn(Slot) -> bool,
        taped: bool,
        arrived: &mut dyn FnMut(Slot, Accumulator) -> Option<Tensor>,
    ) {
        let mut rematerialized = Rematerialized::default();
        let mut parts: BTreeMap<Slot, BTreeMap<usize, Tensor>> = BTreeMap::new();
        let prepare = |tensor: Tensor| if taped { tensor } else { tensor.untaped() };

        while let Some(&slot) = gradients.keys().next_back().max(parts.keys().next_back()) {
            rematerialized.release_after(slot);
            let (origin, pullbacks, role) = {
                let Entry { origin, pullbacks, role, .. } = &self.state().tape.entries[slot];
                (Origin { backward: true, ..origin.clone() }, pullbacks.clone(), role.clone())
            };
            self.within(origin, || {
                if let (Role::Joint(joint), Some(parts)) = (&role, parts.remove(&slot)) {
                    let saved = joint.saved.iter().map(|it| rematerialized.restore(self, it));
                    let saved: Vec<Tensor> = saved.map(prepare).collect();
                    let request = JointRequest {
                        session: self,
                        gradients: &parts,
                        saved: &saved,
                        is_needed: leads,
                        taped,
                    };
                    return self.pull_back_jointly(joint, &request, &mut gradients);
                }
                let shares = gradients.remove(&slot).expect("it is the last");
                let Some(gradient) = arrived(slot, shares) else { return };
                if let Role::Part(head, part) = role
                    && leads(head)
                {
                    parts.entry(head).or_default().insert(part, prepare(gradient.clone()));
                }
                // Later operands first: a product's weight gradient is then out of the way before
                // the chain of elementwise ops on its input gradient begins.
                for pullback in pullbacks.iter().rev() {
                    if !pullback.targets.iter().flatten().any(|&target| leads(target)) {
                        continue;
                    }
                    let saved = pullback.saved.iter().map(|it| rematerialized.restore(self, it));
                    let shares = self.pull_back(slot, pullback, saved.collect(), &gradient, taped);
                    for (target, share) in shares.into_iter().filter(|it| leads(it.0)) {
                        self.add_share(&mut gradients, target, share);
                    }
                }
            });
        }
    }

    fn add_share(&self, gradients: &mut BTreeMap<Slot, Accumulator>, slot: Slot, share: Share) {
        let ty = self.state().tape.entries[slot].ty;
        gradients.entry(slot).or_insert_with(|| Accumulator::new(ty)).add(share);
    }

    /// The tape says that each target has a gradient, so one that only an unused result leads to gets zeros.
    fn pull_back_jointly(
        self: &Arc<Self>,
        joint: &Joint,
        request: &JointRequest,
        gradients: &mut BTreeMap<Slot, Accumulator>,
    ) {
        match (joint.backward)(request) {
            Ok(shares) => {
                shares.into_iter().for_each(|(slot, it)| self.add_share(gradients, slot, it.into()))
            }
            Err(error) => self.fail(error),
        }
        for &target in joint.targets.iter().filter(|&&target| (request.is_needed)(target)) {
            if !gradients.contains_key(&target) {
                let Type { dtype, shape } = self.state().tape.entries[target].ty;
                let zero = Tensor::scalar(0.0, if dtype.is_float() { dtype } else { DType::F32 });
                let zeros = zero.in_session(Some(self.clone())).broadcast_to(&*shape);
                self.add_share(gradients, target, zeros.into());
            }
        }
    }

    fn flow(&self, output: Slot, seed: &Tensor, inputs: Vec<(Slot, Option<Tensor>)>) -> Flow {
        let tensors = &self.state().tape.audited;
        let bare = |(slot, share): &(Slot, Option<Tensor>)| {
            (tensors[slot].clone(), share.as_ref().map(Tensor::bare))
        };
        let inputs = inputs.iter().map(bare).collect();
        Flow { output: tensors[&output].clone(), seed: seed.bare(), inputs }
    }

    /// Each target, and its share.
    fn pull_back(
        self: &Arc<Self>,
        slot: Slot,
        pullback: &Pullback,
        saved: Vec<Tensor>,
        gradient: &Tensor,
        taped: bool,
    ) -> Vec<(Slot, Share)> {
        let prepare = |tensor: &Tensor| if taped { tensor.clone() } else { tensor.untaped() };
        let saved: Vec<Tensor> = saved.iter().map(prepare).collect();
        let shares = (pullback.backward)(&prepare(gradient), &saved);
        self.mark(|| {
            let shares = shares.iter().zip(&pullback.targets);
            let inputs =
                shares.filter_map(|(share, &target)| Some((target?, Some(share.to_dense()))));
            let flow = self.flow(slot, gradient, inputs.collect());
            Mark::Rule { origin: self.origin(), custom: pullback.is_custom, flow }
        });
        let mut checked = Vec::new();
        for (mut share, &target) in shares.into_iter().zip(&pullback.targets) {
            let Some(target) = target else { continue };
            let ty = self.state().tape.entries[target].ty;
            // Only these can come from a user's rule.
            if let Share::Dense(share) = &mut share {
                *share = prepare(share).in_session(Some(self.clone()));
                if share.ty.shape != ty.shape || !share.dtype().is_float() {
                    let message =
                        format!("the gradient {} does not fit its tensor, {ty}", share.ty);
                    self.fail(Error::new(ErrorKind::Shape, message));
                    break;
                }
            }
            checked.push((target, share));
        }
        checked
    }
}
