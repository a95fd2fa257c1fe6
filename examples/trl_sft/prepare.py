"""Make a tiny, randomly initialised GPT-2 over bytes and a data set for it, in tiny/ beside this file."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer, set_seed

TINY = Path(__file__).parent / "tiny"


def main():
    set_seed(0)
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer({token: number for number, token in enumerate(tokens)}, []).save_pretrained(TINY / "model")
    config = GPT2Config(
        vocab_size=len(tokens), n_positions=128, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(TINY / "model")

    lines = [line[:64] for line in "".join(topics.values()).splitlines() if line]  # Python's own language reference
    (TINY / "data").mkdir(exist_ok=True)
    (TINY / "data/train.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines[:500]))


if __name__ == "__main__":
    main()
