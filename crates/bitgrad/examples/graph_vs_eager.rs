//! A step gives the same bits whether it runs op by op or compiled, even on saturated logits, and
//! a softmax in front of the loss is refused either way.
//!
//! ```sh
//! cargo run --release -p bitgrad --example graph_vs_eager
//! ```

use bitgrad::data::{self, Batches};
use bitgrad::prelude::*;

type Model = fn(Scope) -> Sequential;

/// Bare parameters, so large that the logits run into the thousands.
pub fn bare_model(mut net: Scope) -> Sequential {
    let mut weights =
        |name, shape| net.var(name, shape).initializer(Initializer::RandomNormal(0.0, 1.0)).param();
    let (hidden, output) = (weights("hidden", [784, 256]), weights("output", [256, 10]));
    Sequential::new().then(Lambda::new(move |cx, x| {
        x.matmul(&cx.read(&hidden)).relu().matmul(&cx.read(&output))
    }))
}

/// Layers with signs, statistics and random numbers.
pub fn layer_model(mut net: Scope) -> Sequential {
    Sequential::new()
        .then(QuantDense::builder(net.scope("hidden"), 784, 256).use_bias(false).build())
        .then(BatchNorm::new(net.scope("norm"), 256))
        .then(Dropout::new(0.2))
        .then(Dense::new(net.scope("output"), 256, 10))
}

/// Trains for an epoch. Returns the loss of each step, and the bits of all variables at the end.
pub fn train(model: Model, batches: &Batches, eager: bool) -> Result<(Vec<f32>, Vec<u64>)> {
    let mut vars = Vars::new(Device::best(), 42);
    let net = model(vars.scope("net"));
    let params = vars.params("net");
    let adam = Adam::new(&mut vars, &params, 1e-2);
    let step = Step::new(|cx, [images, labels]| {
        let x = images.flatten(1).cast(DType::F32) / 127.5 - 1.0;
        let loss = cross_entropy(&net.forward(cx, &x), labels);
        adam.update(cx, &cx.gradients(&loss, &params));
        [loss]
    });
    // Any step of yours can be checked like this. An error would name the first op that differs.
    step.check_graph_matches_eager(&vars, &batches.get(0, 0)?)?;
    let mut step = step.eager(eager);
    let mut losses = Vec::new();
    for batch in batches.epoch(0) {
        losses.push(step.run(&mut vars, &batch?)?[0].item());
    }
    let values = vars.iter().flat_map(|(_, value)| value.to_vec());
    Ok((losses, values.map(f64::to_bits).collect()))
}

/// The loss and its gradient where the right class has a probability of e⁻²⁰⁰.
pub fn saturated(softmax_first: bool, eager: bool) -> Result<Vec<Tensor>> {
    let step = Step::eval(|_, [logits, label]| {
        let loss = |[x]: &[Tensor; 1]| match softmax_first {
            true => cross_entropy(&x.softmax(-1), label),
            false => cross_entropy(x, label),
        };
        let (loss, [gradient]) = bitgrad::grad(loss, [logits]);
        [loss, gradient]
    });
    let batch = [Tensor::from([[100.0, 0.0, -100.0]]), Tensor::from([2])];
    Ok(step.eager(eager).run(&Vars::new(Device::best(), 0), &batch)?.into_outputs())
}

fn main() -> Result<()> {
    let (images, _) = data::mnist(concat!(env!("CARGO_MANIFEST_DIR"), "/data/fashion-mnist"))?;
    let batches = images.shuffled(0).batches(64);
    for (name, model) in [("bare parameters", bare_model as Model), ("layers", layer_model)] {
        let compiled = train(model, &batches, false)?;
        assert!(compiled == train(model, &batches, true)?, "the two modes differ");
        let (first, last) = (compiled.0[0], compiled.0[batches.len() - 1]);
        println!("{name}: loss {first:.3} to {last:.3}; eager and compiled agree bit for bit");
    }
    for (mode, eager) in [("eager", true), ("compiled", false)] {
        let results = saturated(false, eager)?;
        println!("{mode}, logits [100, 0, -100]: loss {}, gradient {:.0}", results[0], results[1]);
        let refusal = saturated(true, eager).expect_err("losses take logits");
        println!("{mode}, with a softmax first: {refusal}");
    }
    Ok(())
}
