//! The Rust side of `bench.py`: prints the seconds of one run, or of one epoch.

use std::hint::black_box;
use std::time::Instant;

use bitgrad::prelude::*;

fn main() -> Result<()> {
    let [_, task, path, count] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: from_rust run|fit MODEL COUNT");
    };
    let (mut vars, count) = (Vars::new(Device::cpu(), 0), count.parse().expect("a count"));
    let model = bitgrad::import(path, &mut vars)?;
    let network = model.network();
    let sample: Vec<usize> = network.inputs()[0].shape().iter().flatten().copied().collect();
    let seconds = if task == "run" {
        let mut runner = bitgrad::export_network(network, &vars)?.into_model()?.runner(1)?;
        let input = vec![0.5f32; sample.iter().product()];
        least(|| (0..count).try_for_each(|_| black_box(runner.run(&input)).map(drop)))?
            / count as f64
    } else {
        let x = Tensor::random_normal([&[count], &sample[..]].concat(), 0);
        let data =
            Data::from_tensors([x, Tensor::arange(count).remainder(2)])?.shuffled(0).batches(128);
        let adam = Adam::new(&mut vars, &model.params(), 1e-3);
        let mut trainer = Trainer::new(network, cross_entropy, adam).metric("accuracy", accuracy);
        trainer = trainer.progress_bar(false);
        least(|| trainer.fit(&mut vars, &data, 1).map(drop))?
    };
    println!("{seconds}");
    Ok(())
}

fn least(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        work().map(|()| least.min(start.elapsed().as_secs_f64()))
    })
}
