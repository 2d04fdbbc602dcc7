//! The description of a product, and its windows, against their definitions.

use bitgrad_ir::{Axis, AxisMap, Conv, DType, Fill, Op, Phases, Product, Shape, Type, Window};

use crate::ty;

/// Every small axis, with the lengths of its input and its output.
fn small_axes() -> impl Iterator<Item = (Axis, usize, usize)> {
    (0..5 * 7 * 5 * 4 * 3 * 8).filter_map(|mut index: usize| {
        let [size, stride, dilation, before, after, input] = [5, 7, 5, 4, 3, 8].map(|count| {
            let digit = index % count;
            index /= count;
            digit
        });
        let axis =
            Axis { size: size + 1, stride: stride + 1, dilation: dilation + 1, before, after };
        let shape = Shape::new(&[1, input + 1, 1]).unwrap();
        Some((axis, input + 1, Window::new(&[axis]).unwrap().output(&shape, 1).ok()?[1]))
    })
}

/// Each `[result position, operand position, tap of the weights]` that is not padding, in order.
fn meetings(phases: Phases) -> Vec<[usize; 3]> {
    let (mut all, mut positions) = (Vec::new(), 0);
    for phase in (0..phases.count()).map(|first| phases.get(first)) {
        let map = phase.map;
        assert!(map.taps <= phases.most_taps() && map.output <= phases.most_positions());
        positions += map.output;
        for (output, tap) in (0..map.output).flat_map(|o| (0..map.taps).map(move |t| (o, t))) {
            let source = usize::try_from(map.position(output, tap)).ok();
            let target = phase.first + output * phase.period;
            all.extend(
                source.filter(|&at| at < map.input).map(|at| [target, at, phase.weight_tap(tap)]),
            );
        }
    }
    assert_eq!(positions, phases.positions());
    all.sort_unstable();
    all
}

#[test]
fn phases_hold_each_term_of_a_convolution_and_of_its_transpose_once() {
    for (axis, input, output) in small_axes() {
        let taps = (0..output).flat_map(|o| (0..axis.size).map(move |t| (o, t)));
        let forward: Vec<_> =
            taps.filter_map(|(o, t)| Some([o, axis.source(o, t, input)?, t])).collect();
        let mut transposed: Vec<_> = forward.iter().map(|&[o, i, t]| [i, o, t]).collect();
        transposed.sort_unstable();
        let map = AxisMap::new(axis, input, output);
        assert_eq!(meetings(Phases::forward(map)), forward, "{axis:?} over {input}");
        assert_eq!(meetings(Phases::transposed(map)), transposed, "{axis:?} over {input}");
    }
}

#[test]
fn a_map_finds_its_padding() {
    for (axis, input, output) in small_axes() {
        let map = AxisMap::new(axis, input, output);
        let inside =
            |o| (0..axis.size).filter(|&t| axis.source(o, t, input).is_some()).collect::<Vec<_>>();
        for o in 0..output {
            let (taps, repeats) = map.taps_inside(o);
            let taps: Vec<_> = taps.collect();
            assert!(repeats > 0 && (o..output.min(o + repeats)).all(|o| inside(o) == taps));
            let whole = (o..output).filter(|&o| inside(o).len() == axis.size);
            assert!(map.interior(o..output).eq(whole), "{axis:?} over {input}");
        }
        assert_eq!(map.has_padding(), (0..output).any(|o| inside(o).len() < axis.size));
    }
}

#[test]
fn each_product_is_the_gemm_that_its_shapes_say() {
    let decode = |op: Op, operands: [Type; 2]| {
        let result = op.infer(&operands).unwrap()[0];
        let product = Product::new(&op, &operands, result.shape).unwrap();
        assert_eq!(product.sums, result);
        (product.gemm(), product.matrices, product.macs(), product.dims.fill)
    };
    // Three taps at stride 2 take 9 positions to 4, and two groups take 3 channels to 5 each.
    let window = Window::new(&[Axis { size: 3, stride: 2, ..Axis::UNIT }]).unwrap();
    let conv = Conv { window, groups: 2, fill: Fill::PlusOne };
    let (x, weights) = (ty(DType::Bit, &[7, 9, 6]), ty(DType::Bit, &[3, 3, 10]));
    let (dy, macs) = (ty(DType::F32, &[7, 4, 10]), 7 * 4 * 10 * 9);
    assert_eq!(
        decode(Op::Conv { conv, epilogue: None }, [x, weights]),
        ([28, 5, 9], 1, macs, Fill::PlusOne)
    );
    assert_eq!(
        decode(Op::ConvInputGrad { conv, input: x.shape }, [dy, weights]),
        ([63, 3, 15], 1, macs, Fill::Zero)
    );
    assert_eq!(decode(Op::ConvWeightGrad(conv), [x, dy]), ([9, 5, 28], 1, macs, Fill::PlusOne));

    for transposed in [[false, false], [false, true], [true, false], [true, true]] {
        let a = ty(DType::F64, if transposed[0] { &[2, 3, 7, 4] } else { &[2, 3, 4, 7] });
        let b = ty(DType::F64, if transposed[1] { &[2, 3, 5, 7] } else { &[2, 3, 7, 5] });
        assert_eq!(decode(Op::Matmul { transposed }, [a, b]), ([4, 5, 7], 6, 840, Fill::Zero));
    }
    assert!(Product::new(&Op::Concat(0), &[x, x], x.shape).is_none());
}
