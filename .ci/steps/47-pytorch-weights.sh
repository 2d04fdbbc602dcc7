# A pretrained ResNet-18 gives the logits that PyTorch gave in tests/fixtures/pytorch/record.py.
need_python hub huggingface_hub
weights=$("$TOOLS/hub/bin/python" -c '
from huggingface_hub import hf_hub_download
print(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))')
echo "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612  $weights" | sha256sum --check --quiet
BITGRAD_RESNET18=$weights cargo test --workspace --test suite pytorch::weights -- --ignored
