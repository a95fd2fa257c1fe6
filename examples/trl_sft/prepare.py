"""Make a tiny, randomly initialised Llama over bytes and a data set for it, in tiny/ beside this file.

The files are written without transformers, whose import would take far longer than all the rest.
"""

import json
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

TINY = Path(__file__).parent / "tiny"
TOKENS = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
WIDTH = 32
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(TOKENS),
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
}


def write_model(folder):
    shapes = {f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    shapes["embed_tokens"] = (len(TOKENS), WIDTH)
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.02, shape) for name, shape in shapes.items()}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[name] = np.ones(WIDTH)
    tensors = {f"model.{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(TOKENS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": TOKENS[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main():
    for name in ("model", "data"):
        (TINY / name).mkdir(parents=True, exist_ok=True)
    write_model(TINY / "model")
    write_tokenizer(TINY / "model")
    lines = [line[:64] for line in "".join(topics.values()).splitlines() if line]  # Python's own language reference
    (TINY / "data/train.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines[:500]))


if __name__ == "__main__":
    main()
