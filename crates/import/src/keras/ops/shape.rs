//! Ops that rearrange, or leave the values as they are.

use crate::graph::Movement;
use crate::keras::options::Options;

pub(super) fn op(options: &mut Options, name: &str) -> Option<Movement> {
    Some(match name {
        "identity" | "convert_to_tensor" | "cast" => {
            let floats = ["float32", "float16", "bfloat16", "float64"].map(|name| (name, ()));
            options.choice("dtype", &floats);
            Movement::Identity
        }
        "stop_gradient" => Movement::StopGradient,
        "stack" => Movement::Stack(options.get("axis").unwrap_or(0)),
        "reshape" => {
            let sizes: Vec<i64> = options.require("shape");
            Movement::Reshape(sizes.into_iter().map(|size| size.try_into().ok()).collect())
        }
        "transpose" => {
            options.take("conjugate");
            Movement::Permute(options.require("perm"))
        }
        "expand_dims" => Movement::Unsqueeze(options.require("axis")),
        "squeeze" => Movement::Squeeze(options.list("axis").filter(|axes| !axes.is_empty())),
        "reverse" => Movement::Reverse(options.require_list("axis")),
        "tile" => Movement::Tile(options.require("multiples")),
        "depth_to_space" => Movement::DepthToSpace(block_size(options)),
        "space_to_depth" => Movement::SpaceToDepth(block_size(options)),
        "pad" => {
            let borders = options.require("paddings");
            let value = options.get("constant_values").unwrap_or(0.0);
            options.choice("mode", &[("constant", ())]);
            Movement::Pad { borders, value }
        }
        _ => return None,
    })
}

fn block_size(options: &mut Options) -> u16 {
    options.only("data_format", "NHWC");
    options.require("block_size")
}
