//! Hugging Face folders, and the zoo's BitNet with their weights.

use bitgrad::prelude::*;
use bitgrad::zoo::BitNet;
use bitgrad::{Import, export_network};
use bitgrad_tests::support::{both_modes, test_device};

use super::{CASES, assert_agrees, edited, expected, import, imported, logits, recorded};

#[test]
fn each_gives_the_logits_of_transformers_with_packed_and_with_latent_weights() -> Result<()> {
    for (case, is_latent) in CASES.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let want = expected(case);
        let got = logits(&import(case).latent_weights(is_latent), &want["tokens"])?;
        assert_agrees(&got, &want["logits"], &format!("{case}, latent: {is_latent}"));
    }
    Ok(())
}

#[test]
fn an_exported_one_has_the_same_bits_and_runs_its_products_packed() -> Result<()> {
    for case in CASES {
        let (tokens, import) = (&expected(case)["tokens"], import(case).input_shape([9]));
        let (model, vars) = imported(&import)?;
        let exported = export_network(model.network(), &vars)?;
        let got = exported.to_model()?.runner(2)?.run(&tokens.to_vec::<i32>())?.to_vec();
        assert!(
            test_device().is_gpu() || got == logits(&import, tokens)?.to_vec::<f32>(),
            "{case}"
        );
        if case == "tied" || case == "online" {
            let per_block = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 44;
            assert_eq!(exported.summary()?.total().weights()[&2], 2 * per_block, "{case}");
        }
    }
    Ok(())
}

#[test]
fn a_packed_one_has_no_variable_but_its_norms() -> Result<()> {
    let (model, _) = imported(&import("tied"))?;
    assert!(model.weights().iter().all(|weight| weight.name().ends_with("norm.weight")));
    let (model, _) = imported(&import("tied").latent_weights(true))?;
    assert_eq!(model.params().iter().filter(|param| param.bits() == Some(2)).count(), 14);
    Ok(())
}

#[test]
fn online_ones_have_the_gradients_of_transformers() -> Result<()> {
    for case in ["online", "llama_online"] {
        let (want, (model, mut vars)) = (expected(case), imported(&import(case))?);
        let params = model.params();
        assert_eq!(params.len(), want.keys().filter(|name| name.starts_with("grad/")).count());
        let step = Step::new_variadic(|cx, batch| {
            let loss = cross_entropy(&model.network().forward(cx, &batch[0]), &batch[1]);
            let gradients = cx.gradients(&loss, &params);
            gradients.iter().map(|(_, gradient)| gradient.clone()).chain([loss]).collect()
        });
        for mut step in both_modes(&step) {
            let got = step.run(&mut vars, &[want["tokens"].clone(), want["labels"].clone()])?;
            assert_agrees(&got[params.len()], &want["loss"], case);
            for (at, weight) in model.weights().iter().enumerate() {
                assert_agrees(&got[at], &want[&format!("grad/{}", weight.name())], weight.name());
            }
        }
    }
    Ok(())
}

/// What transformers calls a variable of the zoo's network.
fn name_in_transformers(path: &str) -> String {
    let renamed = [
        ("net/embedding/embeddings", "model.embed_tokens.weight"),
        ("net/block", "model.layers."),
        ("net/norm", "model.norm"),
        ("/attention_norm", ".input_layernorm"),
        ("/attention/output_norm", ".self_attn.attn_sub_norm"),
        ("/attention/query", ".self_attn.q_proj"),
        ("/attention/key", ".self_attn.k_proj"),
        ("/attention/value", ".self_attn.v_proj"),
        ("/attention/output", ".self_attn.o_proj"),
        ("/mlp_norm", ".post_attention_layernorm"),
        ("/down_norm", ".mlp.ffn_sub_norm"),
        ("/gate", ".mlp.gate_proj"),
        ("/up", ".mlp.up_proj"),
        ("/down", ".mlp.down_proj"),
        ("/kernel", ".weight"),
        ("/gamma", ".weight"),
    ];
    renamed.iter().fold(path.into(), |path: String, (ours, theirs)| path.replace(ours, theirs))
}

#[test]
fn the_zoo_s_network_has_the_logits_and_gradients_of_transformers() -> Result<()> {
    let (want, weights) = (expected("online"), recorded("online/model/model.safetensors"));
    let mut vars = Vars::new(test_device(), 0);
    let builder = BitNet::builder(vars.scope("net"), 24, 32, 2).heads(4).key_value_heads(2);
    let (model, params) = (builder.hidden_width(44).build(), vars.params("net"));
    let laid_out = |param: &Var, x: &Tensor| {
        if param.path().ends_with("kernel") { x.transpose(0, 1) } else { x.clone() }
            .cast(DType::F32)
    };
    for param in &params {
        vars.set(param, &laid_out(param, &weights[&name_in_transformers(param.path())]))?;
    }
    let mut step = Step::new_variadic(|cx, batch| {
        let logits = model.forward(cx, &batch[0]);
        let gradients = cx.gradients(&cross_entropy(&logits, &batch[1]), &params);
        gradients.iter().map(|(_, gradient)| gradient.clone()).chain([logits]).collect()
    });
    let got = step.run(&mut vars, &[want["tokens"].clone(), want["labels"].clone()])?;
    assert_agrees(&got[params.len()], &want["logits"], "the logits");
    for (at, param) in params.iter().enumerate() {
        let theirs = &want[&format!("grad/{}", name_in_transformers(param.path()))];
        assert_agrees(&got[at], &laid_out(param, theirs), param.path());
    }
    Ok(())
}

#[test]
fn a_stored_head_is_used_where_it_differs_from_the_table_that_it_is_tied_to() -> Result<()> {
    let want = expected("tied");
    for (factor, variables) in [(1.0, 24), (2.0, 25)] {
        let folder = edited("tied", |_, tensors| {
            tensors.insert("lm_head.weight".into(), &tensors["model.embed_tokens.weight"] * factor);
        });
        let import = Import::new(folder.path()).latent_weights(true);
        assert_agrees(
            &logits(&import, &want["tokens"])?,
            &(&want["logits"] * factor),
            "the logits",
        );
        assert_eq!(imported(&import)?.0.params().len(), variables);
    }
    Ok(())
}

#[test]
fn one_can_be_cut_at_a_module() -> Result<()> {
    let want = expected("tied");
    let hidden = logits(&import("tied").output_layer("model.norm"), &want["tokens"])?;
    let table = &recorded("tied/model/model.safetensors")["model.embed_tokens.weight"];
    assert_agrees(&hidden.matmul(&table.transpose(0, 1)), &want["logits"], "the logits");
    Ok(())
}
