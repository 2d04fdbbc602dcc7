"""Trains transformers' BitNet as the example `bitnet_text` trains bitgrad's, and prints its loss curve.

usage: torch_bitnet_text.py START STEPS [EVERY]

START is the file that the example's `--save-start` wrote. Each line has the mean loss of EVERY steps, 50 by default.
"""

import math
import os
import sys
import time

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import BitNetConfig, BitNetForCausalLM, BitNetQuantConfig
from transformers.integrations.bitnet import replace_with_bitnet_linear

CONTEXT, BATCH, RATE = 64, 16, 3e-3
NAMES = {
    "net/embedding/embeddings": "model.embed_tokens.weight",
    "net/block": "model.layers.",
    "net/norm": "model.norm",
    "/attention_norm": ".input_layernorm",
    "/attention/output_norm": ".self_attn.attn_sub_norm",
    "/attention/query": ".self_attn.q_proj",
    "/attention/key": ".self_attn.k_proj",
    "/attention/value": ".self_attn.v_proj",
    "/attention/output": ".self_attn.o_proj",
    "/mlp_norm": ".post_attention_layernorm",
    "/down_norm": ".mlp.ffn_sub_norm",
    "/gate": ".mlp.gate_proj",
    "/up": ".mlp.up_proj",
    "/down": ".mlp.down_proj",
    "/kernel": ".weight",
    "/gamma": ".weight",
}


def network(start: dict[str, Tensor]) -> nn.Module:
    weights = {}
    for path, value in start.items():
        name = path
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        if path.startswith("net/"):
            weights[name] = value.T.contiguous() if path.endswith("kernel") else value
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    config = BitNetConfig(
        vocab_size=len(weights["lm_head.weight"]),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        bos_token_id=None,
        eos_token_id=None,
    )
    quantization = BitNetQuantConfig(
        linear_class="autobitlinear", quantization_mode="online"
    )
    model = replace_with_bitnet_linear(
        BitNetForCausalLM(config), ["lm_head"], quantization
    )
    model.load_state_dict(weights, assign=True)
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def main() -> None:
    start, steps = load_file(sys.argv[1]), int(sys.argv[2])
    every = int(sys.argv[3]) if len(sys.argv) > 3 else 50
    model, tokens, losses = network(start), start["tokens"].long(), []
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
    )
    began = time.process_time()
    for step in range(steps):
        starts = (
            torch.arange(step * BATCH, (step + 1) * BATCH)
            * 2_654_435_761
            % (len(tokens) - CONTEXT)
        )
        windows = tokens[starts[:, None] + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(
            model(windows[:, :-1], use_cache=False).logits.flatten(0, 1),
            windows[:, 1:].flatten(),
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) % every == 0:
            print(
                f"step {len(losses)}: loss {sum(losses[-every:]) / every:.4f}",
                flush=True,
            )
    print(f"{time.process_time() - began:.1f} s of processor time", file=sys.stderr)


if __name__ == "__main__":
    main()
