//! The shape rules. Eager runs, captures and loaded files all pass through them, so they accept
//! nothing that a kernel could trip over, and they never panic.

use alloc::vec;
use alloc::vec::Vec;

use crate::{
    Conv, DType, Fill, HAS_ATTENTION, HAS_SCANS, MAX_OPERANDS, MAX_SCAN_OPERANDS, Op, Pooling,
    Product, Reduction, Shape, Type, TypeError, Window,
};

type Result<T> = core::result::Result<T, TypeError>;

impl Op {
    /// The types of the results, or why the op does not accept these operands.
    pub fn infer(&self, operands: &[Type]) -> Result<Vec<Type>> {
        let most = if let Self::Scan(_) = self { MAX_SCAN_OPERANDS } else { MAX_OPERANDS };
        require!(Shape: operands.len() <= most, "more than {most} operands");
        let results = match *self {
            Self::Map { shape, ref program } => program.infer(shape, operands)?,
            Self::Reduce { kind, start, end } => {
                vec![reduce(kind, start, end, exactly(operands)?)?]
            }
            Self::ArgSort { count, .. } => vec![argsort(count, exactly(operands)?)?],
            Self::Moments => vec![moments(exactly(operands)?)?],
            Self::Gather { axis, batch } => vec![gather(axis, batch, exactly(operands)?)?],
            Self::ScatterAdd { axis, batch, size } => {
                vec![scatter_add(axis, batch, size, exactly(operands)?)?]
            }
            Self::Reshape(shape) => {
                let [Type { dtype, shape: from }] = exactly(operands)?;
                require!(Shape: from.elements() == shape.elements(), "cannot reshape {from} to {shape}");
                vec![Type { dtype, shape }]
            }
            Self::Permute(ref order) => vec![permute(order, exactly(operands)?)?],
            Self::Slice { axis, start, step, len } => {
                let [x] = exactly(operands)?;
                let shape = x.shape.with(axis, len)?;
                check_strided_range(start, step, len, x.shape[axis])?;
                vec![Type { shape, ..x }]
            }
            Self::Pad { axis, start, step, size } => {
                let [x, fill] = exactly(operands)?;
                require!(DType: fill == Type { shape: Shape::SCALAR, ..x }, "cannot pad {x} with {fill}");
                let shape = x.shape.with(axis, size)?;
                check_strided_range(start, step, x.shape[axis], size)?;
                vec![Type { shape, ..x }]
            }
            Self::Concat(axis) => vec![concat(axis, operands)?],
            Self::Matmul { transposed } => vec![matmul(transposed, exactly(operands)?)?],
            Self::Conv { ref conv, ref epilogue } => match epilogue {
                None => vec![convolution(conv, exactly(operands)?)?],
                Some(program) => {
                    let (factors, rest) = operands.split_at(operands.len().min(2));
                    let sums = convolution(conv, exactly(factors)?)?;
                    require!(Shape: !program.has_sums(), "an epilogue cannot sum");
                    program.infer(sums.shape, &[&[sums], rest].concat())?
                }
            },
            Self::ConvInputGrad { ref conv, input } => {
                let [dy, weights] = exactly(operands)?;
                check_gradient(dy, conv.output(&input, &weights.shape)?)?;
                let outputs = weights.shape.columns() / conv.groups;
                check_depth(conv.window.taps().saturating_mul(outputs), dy, weights)?;
                vec![Type { dtype: gradient_product_dtype(dy, weights)?, shape: input }]
            }
            Self::ConvWeightGrad(ref conv) => {
                let [x, dy] = exactly(operands)?;
                let shape = conv.weights(x.shape.columns(), dy.shape.columns())?;
                check_gradient(dy, conv.output(&x.shape, &shape)?)?;
                check_fill(conv, x)?;
                let dtype = gradient_product_dtype(dy, x)?;
                require!(DType: dtype.is_float(), "the gradient {dy} must be cast to a float type first");
                vec![Type { dtype, shape }]
            }
            Self::Attention { .. } | Self::AttentionGrad { .. } if !HAS_ATTENTION => {
                return Err(TypeError::Shape("attention needs the `attention` feature".into()));
            }
            Self::Attention { causal } => crate::Attention::results(causal, operands)?,
            Self::AttentionGrad { causal } => crate::Attention::gradients(causal, operands)?,
            Self::Pool(kind, ref window) => pool(kind, window, exactly(operands)?)?,
            Self::PoolGrad { ref window, input } => vec![pool_grad(window, input, operands)?],
            Self::Scan(ref scan) if HAS_SCANS => scan.infer(operands)?,
            Self::Scan(_) => unreachable!(),
            Self::AllReduce(_) => {
                let [x] = exactly(operands)?;
                require!(DType: x.dtype == DType::F32, "ranks add up f32, not {x}");
                vec![x]
            }
            Self::Assert(_) => {
                let [x] = exactly(operands)?;
                require!(DType: x.dtype == DType::Bool, "the condition is {}, not bool", x.dtype);
                vec![x]
            }
            Self::Random { shape, .. } => {
                let [key] = exactly(operands)?;
                require!(DType: key == Type::new(DType::I32, &[4])?, "a key is i32[4], not {key}");
                require!(Shape: u32::try_from(shape.elements() / 4).is_ok(), "{shape} is too large");
                vec![Type { dtype: DType::F32, shape }]
            }
        };
        let count = results.len();
        require!(Shape: (1..=most).contains(&count), "an op cannot have {count} results");
        Ok(results)
    }
}

fn exactly<const N: usize>(operands: &[Type]) -> Result<[Type; N]> {
    let wrong = |_| TypeError::Shape(alloc::format!("takes {N} operands, not {}", operands.len()));
    operands.try_into().map_err(wrong)
}

fn check_accumulates(dtype: DType) -> Result<()> {
    let fits = matches!(dtype, DType::F32 | DType::F64 | DType::I32);
    require!(DType: fits, "{dtype} must be cast to f32, f64 or i32 first");
    Ok(())
}

fn moments([x, epsilon]: [Type; 2]) -> Result<Type> {
    let is_wide = matches!(x.dtype, DType::F32 | DType::F64);
    require!(DType: is_wide && epsilon.dtype == x.dtype, "{x} and {epsilon} must both be f32 or f64");
    require!(Shape: x.shape.rank() > 0 && epsilon.shape.rank() == 0, "needs rows and a scalar, not {x} and {epsilon}");
    Ok(Type { shape: Shape::join(&[&x.shape[..x.shape.rank() - 1], &[2]])?, ..x })
}

fn reduce(kind: Reduction, start: usize, end: usize, [x]: [Type; 1]) -> Result<Type> {
    let shape = x.shape;
    require!(Shape: start <= end && end <= shape.rank(), "{shape} has no axes {start}..{end}");
    check_accumulates(x.dtype)?;
    let length: usize = shape[start..end].iter().product();
    require!(Shape: length > 0 || kind == Reduction::Sum, "{shape} is empty, so it has no maximum");
    let dtype = match kind {
        Reduction::Sum | Reduction::Max => x.dtype,
        Reduction::ArgMax => {
            require!(Shape: i32::try_from(length).is_ok(), "{shape} is too long for i32 positions");
            DType::I32
        }
    };
    Ok(Type {
        dtype,
        shape: Shape::join(&[&shape[..start], &vec![1; end - start], &shape[end..]])?,
    })
}

fn argsort(count: usize, [x]: [Type; 1]) -> Result<Type> {
    check_accumulates(x.dtype)?;
    let length = x.shape.columns();
    require!(Shape: count <= length, "an axis of size {length} does not have {count} elements");
    require!(Shape: i32::try_from(length).is_ok(), "{} is too long for i32 positions", x.shape);
    Ok(Type { dtype: DType::I32, shape: x.shape.with(x.shape.rank().saturating_sub(1), count)? })
}

fn gather(axis: usize, batch: usize, [x, indices]: [Type; 2]) -> Result<Type> {
    require!(DType: indices.dtype == DType::I32, "indices must be i32, not {}", indices.dtype);
    let (from, picks) = (x.shape, indices.shape);
    require!(Shape: axis < from.rank(), "{from} has no axis {axis}");
    require!(
        Shape: batch <= axis && picks.starts_with(&from[..batch]),
        "the indices {picks} do not share their first {batch} axes with {from}"
    );
    Ok(Type { shape: Shape::join(&[&from[..axis], &picks[batch..], &from[axis + 1..]])?, ..x })
}

fn scatter_add(axis: usize, batch: usize, size: usize, operands: [Type; 2]) -> Result<Type> {
    let [updates, indices] = operands;
    check_accumulates(updates.dtype)?;
    let behind = axis.saturating_add(indices.shape.rank().saturating_sub(batch));
    require!(Shape: behind <= updates.shape.rank(), "the updates {updates} do not fit {indices}");
    let shape = Shape::join(&[&updates.shape[..axis], &[size], &updates.shape[behind..]])?;
    let result = Type { shape, ..updates };
    let gathered = gather(axis, batch, [result, indices])?;
    require!(Shape: gathered == updates, "the updates {updates} do not fit {indices}");
    Ok(result)
}

fn permute(order: &[usize], [x]: [Type; 1]) -> Result<Type> {
    let rank = x.shape.rank();
    require!(
        Shape: order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
        "{order:?} is not an order of the axes of {}", x.shape
    );
    Type::new(x.dtype, &order.iter().map(|&axis| x.shape[axis]).collect::<Vec<_>>())
}

fn check_strided_range(start: usize, step: usize, len: usize, size: usize) -> Result<()> {
    require!(Shape: step > 0, "the step must be at least 1");
    let end = match len.checked_sub(1) {
        Some(gaps) => gaps.saturating_mul(step).saturating_add(start).saturating_add(1),
        None => start,
    };
    require!(Shape: end <= size, "the range {start}..{end} does not fit an axis of size {size}");
    require!(Shape: step <= size.max(1), "the step {step} is longer than the axis, of size {size}");
    Ok(())
}

fn concat(axis: usize, parts: &[Type]) -> Result<Type> {
    require!(Shape: !parts.is_empty(), "there is nothing to join");
    let first = parts[0];
    let mut size = 0;
    for part in parts {
        require!(DType: part.dtype == first.dtype, "cannot join {first} and {part}");
        require!(
            Shape: part.shape.with(axis, 0)? == first.shape.with(axis, 0)?,
            "cannot join {} and {} along axis {axis}", first.shape, part.shape
        );
        size = part.shape[axis].saturating_add(size);
    }
    Ok(Type { shape: first.shape.with(axis, size)?, ..first })
}

fn product_dtype(a: Type, b: Type) -> Result<DType> {
    let dtypes = [a.dtype, b.dtype];
    require!(
        DType: dtypes.iter().all(|&dtype| dtype.is_float() || dtype.is_code()),
        "cannot multiply {a} by {b}; cast to a float type first"
    );
    require!(
        DType: a.dtype == b.dtype || a.dtype.is_code() || b.dtype.is_code(),
        "the operands are {} and {}; cast one of them", a.dtype, b.dtype
    );
    Ok(crate::product::accumulator(dtypes))
}

fn gradient_product_dtype(dy: Type, factor: Type) -> Result<DType> {
    let widened = dy.dtype == DType::F32 && matches!(factor.dtype, DType::F16 | DType::BF16);
    if widened { Ok(DType::F32) } else { product_dtype(dy, factor) }
}

fn matmul(transposed: [bool; 2], [a, b]: [Type; 2]) -> Result<Type> {
    let (dtype, factors) = (product_dtype(a, b)?, (a, b));
    let (a, b) = (a.shape, b.shape);
    require!(Shape: a.rank() >= 2 && a.rank() == b.rank(), "cannot multiply {a} by {b}");
    let batch = a.rank() - 2;
    let sides = |shape: Shape, swap: bool| {
        (shape[batch + usize::from(swap)], shape[batch + usize::from(!swap)])
    };
    let ((m, k), (depth, n)) = (sides(a, transposed[0]), sides(b, transposed[1]));
    require!(Shape: k == depth && a[..batch] == b[..batch], "cannot multiply {a} by {b}");
    check_depth(depth, factors.0, factors.1)?;
    Ok(Type { dtype, shape: Shape::join(&[&a[..batch], &[m, n]])? })
}

fn check_depth(depth: usize, a: Type, b: Type) -> Result<()> {
    let fits = Product::max_depth([a.dtype, b.dtype]).is_none_or(|most| depth <= most);
    require!(Shape: fits, "a sum of {depth} terms of {} by {} is too long to be exact", a.dtype, b.dtype);
    Ok(())
}

fn check_fill(conv: &Conv, x: Type) -> Result<()> {
    let value = conv.fill.value();
    let is_code = x.dtype.codes().is_some_and(|codes| codes.contains(&value.into()));
    let fits = conv.fill == Fill::of(value) && (value == 0 || is_code);
    require!(DType: fits, "{} cannot be padded with {value}", x.dtype);
    Ok(())
}

fn convolution(conv: &Conv, [x, weights]: [Type; 2]) -> Result<Type> {
    let shape = conv.output(&x.shape, &weights.shape)?;
    check_fill(conv, x)?;
    check_depth(weights.shape.rows(), x, weights)?;
    Ok(Type { dtype: product_dtype(x, weights)?, shape })
}

fn check_gradient(dy: Type, expected: Shape) -> Result<()> {
    require!(Shape: dy.shape == expected, "expected {expected}, but got {}", dy.shape);
    Ok(())
}

fn pool(kind: Pooling, window: &Window, [x]: [Type; 1]) -> Result<Vec<Type>> {
    let takes_bits = kind == Pooling::Max && x.dtype == DType::Bit;
    require!(DType: x.dtype.is_float() || takes_bits, "{} must be cast to a float type first", x.dtype);
    let shape = window.output(&x.shape, x.shape.columns())?;
    for (axis, &size) in window.axes().iter().zip(&x.shape[1..]) {
        require!(Shape: axis.dilation == 1, "pooling has no dilation");
        let covers_input = size > 0 && axis.before < axis.size && axis.after < axis.size;
        require!(Shape: covers_input, "a window over {} would hold nothing but padding", x.shape);
    }
    require!(Shape: i32::try_from(window.taps()).is_ok(), "the window is too large");
    let pooled = Type { shape, ..x };
    let tap = Type { dtype: if window.taps() <= 256 { DType::U8 } else { DType::I32 }, shape };
    Ok(if kind == Pooling::MaxWithTap { vec![pooled, tap] } else { vec![pooled] })
}

fn pool_grad(window: &Window, input: Shape, operands: &[Type]) -> Result<Type> {
    require!(Shape: !operands.is_empty(), "the gradient is missing");
    let result = Type { dtype: operands[0].dtype, shape: input };
    let kind = if operands.len() == 1 { Pooling::Average } else { Pooling::MaxWithTap };
    let expected = pool(kind, window, [result])?;
    require!(Shape: expected == operands, "expected {expected:?}, but got {operands:?}");
    Ok(result)
}
