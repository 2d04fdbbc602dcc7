//! The shape rules of attention and its gradient, and the sizes that they read off the operands.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use crate::{DType, Op, Shape, Type, TypeError};

/// Whether the `attention` feature is on. Without it no graph takes these ops.
pub const HAS_ATTENTION: bool = cfg!(feature = "attention");

/// What the kernels of [`Op::Attention`] and [`Op::AttentionGrad`] start from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Whether query `t` sees only the keys up to `t`, and those of the cache.
    pub causal: bool,
    /// The number of sequences.
    pub batch: usize,
    /// The queries of one sequence and head.
    pub queries: usize,
    /// Its keys, without those of the cache.
    pub keys: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and values. Each serves that share of the queries' heads, in order.
    pub groups: usize,
    /// The length of a query, and of a key.
    pub key_width: usize,
    /// The length of a value, and of a result.
    pub value_width: usize,
    /// The most keys that the cache holds, if there is one.
    pub capacity: Option<usize>,
    /// If the last operand is a mask, how many of its rows lie between neighbouring sequences,
    /// heads and queries.
    pub mask_steps: Option<[usize; 3]>,
}

impl Attention {
    /// `None` for any other op, or if its shape rule fails.
    pub fn new(op: &Op, operands: &[Type]) -> Option<Self> {
        match *op {
            Op::Attention { causal } => Self::forward(causal, operands).ok(),
            Op::AttentionGrad { causal } => Self::backward(causal, operands).ok(),
            _ => None,
        }
    }

    /// The heads of queries that share one of keys.
    pub fn heads_per_group(&self) -> usize {
        self.heads / self.groups
    }

    /// The keys that a query sees unless the mask hides them, behind `past` keys of the cache.
    pub fn seen_by(&self, query: usize, past: usize) -> Range<usize> {
        0..past + if self.causal { self.keys.min(query + 1) } else { self.keys }
    }

    /// The row of the mask for a sequence, head and query.
    pub fn mask_row(&self, [sequence, head, query]: [usize; 3]) -> Option<usize> {
        self.mask_steps.map(|steps| sequence * steps[0] + head * steps[1] + query * steps[2])
    }

    pub(crate) fn results(causal: bool, operands: &[Type]) -> Result<Vec<Type>, TypeError> {
        let attention = Self::forward(causal, operands)?;
        let q = operands[0];
        let per_query = |width| Ok(Type { shape: q.shape.with(3, width)?, ..q });
        [attention.value_width, 2].into_iter().map(per_query).collect()
    }

    pub(crate) fn gradients(causal: bool, operands: &[Type]) -> Result<Vec<Type>, TypeError> {
        Self::backward(causal, operands).map(|_| vec![operands[0], operands[1], operands[2]])
    }

    fn forward(causal: bool, operands: &[Type]) -> Result<Self, TypeError> {
        let &[q, k, v, past_keys, past_values, length] = operands else {
            return Self::plain(causal, operands);
        };
        let capacity = past_keys.shape.get(1).copied().unwrap_or(0);
        for (past, new) in [(past_keys, k), (past_values, v)] {
            let fits = past == Type { shape: new.shape.with(1, capacity)?, ..new };
            require!(Shape: fits, "the cache {past} does not fit {new}");
        }
        let is_count = length == Type { dtype: DType::I32, shape: Shape::SCALAR };
        require!(DType: is_count, "a cache's length is one i32, not {length}");
        Ok(Self { capacity: Some(capacity), ..Self::plain(causal, &[q, k, v])? })
    }

    fn backward(causal: bool, operands: &[Type]) -> Result<Self, TypeError> {
        require!(Shape: operands.len() >= 6, "takes 6 operands, and perhaps a mask");
        let attention = Self::plain(causal, &[&operands[..3], &operands[6..]].concat())?;
        for (&given, width) in operands[3..].iter().zip([attention.value_width, 2, 1]) {
            let wanted = Type { shape: operands[0].shape.with(3, width)?, ..operands[0] };
            require!(Shape: given == wanted, "expected {wanted}, but got {given}");
        }
        Ok(attention)
    }

    /// Of `(q, k, v)`, and perhaps a mask.
    fn plain(causal: bool, operands: &[Type]) -> Result<Self, TypeError> {
        let (&[q, k, v] | &[q, k, v, _]) = operands else {
            return Err(TypeError::Shape("takes queries, keys and values".into()));
        };
        let is_wide = matches!(q.dtype, DType::F32 | DType::F64);
        require!(DType: is_wide && [k.dtype, v.dtype] == [q.dtype; 2], "{q}, {k} and {v} must all be f32 or f64");
        let fits = [q, k, v].iter().all(|ty| ty.shape.rank() == 4)
            && [q.shape[0], q.shape[3]] == [k.shape[0], k.shape[3]]
            && k.shape[..3] == v.shape[..3];
        require!(
            Shape: fits,
            "expected queries [batch, T, heads, D], keys [batch, S, groups, D] and values \
             [batch, S, groups, E], but got {}, {} and {}", q.shape, k.shape, v.shape
        );
        let [batch, queries, heads, key_width] = [0, 1, 2, 3].map(|axis| q.shape[axis]);
        let [keys, groups, value_width] = [1, 2, 3].map(|axis| v.shape[axis]);
        require!(
            Shape: groups > 0 && heads.is_multiple_of(groups),
            "{heads} heads of queries cannot share {groups} of keys"
        );
        let mut mask_steps = None;
        if let Some(&Type { dtype, shape }) = operands.get(3) {
            require!(DType: dtype == DType::Bool, "the mask is {dtype}, not bool");
            let full = [batch, heads, queries, keys];
            let fits = shape.rank() == 4
                && (0..4).all(|axis| shape[axis] == full[axis] || (shape[axis] == 1 && axis < 3));
            require!(Shape: fits, "the mask {shape} does not fit [batch, heads, queries, keys], which is {full:?}");
            let step = |axis: usize| match shape[axis] {
                1 => 0,
                _ => shape[axis + 1..3].iter().product(),
            };
            mask_steps = Some([0, 1, 2].map(step));
        }
        Ok(Self {
            causal,
            batch,
            queries,
            keys,
            heads,
            groups,
            key_width,
            value_width,
            capacity: None,
            mask_steps,
        })
    }
}
