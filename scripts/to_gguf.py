"""Download a model from Hugging Face and convert it to GGUF, the format of llama-server.

llama.cpp's own converter needs PyTorch, which is larger than these models. This one needs only
NumPy, and knows three families: SmolLM2 for chat, GPT-2 for the tests, and BERT for embeddings.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "bert": gguf.MODEL_ARCH.BERT,
}
# GPT-2 was not trained to chat. With this template, it continues the text of the last message.
PLAIN_CHAT = "{% for message in messages %}{{ '\\n' + message.content }}{% endfor %}"


def convert(source: Path, target: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    family = config["model_type"]
    if family not in ARCHITECTURES:
        raise SystemExit(f"This is a {family} model; convert it with llama.cpp's own script.")
    if family == "gpt2":
        config |= {
            "max_position_embeddings": config["n_positions"],
            "hidden_size": config["n_embd"],
            "intermediate_size": 4 * config["n_embd"],
            "num_hidden_layers": config["n_layer"],
            "num_attention_heads": config["n_head"],
        }

    writer = gguf.GGUFWriter(target, family)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])

    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_token_types(
        [gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens]
    )
    if family == "llama":
        describe_smollm(writer, config, tokens, source)
    elif family == "gpt2":
        describe_gpt2(writer, config, tokens, source)
    else:
        describe_bert(writer, config, tokens, special)

    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config["num_hidden_layers"])
    for name, tensor in read_tensors(source / "model.safetensors"):
        if name.startswith(("pooler.", "embeddings.position_ids")):
            continue  # llama.cpp pools and numbers the tokens itself.
        if name.endswith(".attn.bias"):
            continue  # This is GPT-2's causal mask, which llama.cpp also makes itself.
        if name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            tensor = np.ascontiguousarray(tensor.T)  # GPT-2 stores its matrices transposed.
        elif name.endswith("q_proj.weight"):
            tensor = interleave_heads(tensor, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            tensor = interleave_heads(tensor, config["num_key_value_heads"])
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        # llama.cpp needs vectors and these two small tables in full precision.
        full = tensor.ndim == 1 or name.startswith(("position_embd", "token_types"))
        writer.add_tensor(name, tensor if full else tensor.astype(np.float16))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_smollm(writer: gguf.GGUFWriter, config: dict, tokens: list[str], source: Path) -> None:
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def describe_gpt2(writer: gguf.GGUFWriter, config: dict, tokens: list[str], source: Path) -> None:
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_add_bos_token(False)
    writer.add_chat_template(PLAIN_CHAT)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def describe_bert(
    writer: gguf.GGUFWriter, config: dict, tokens: list[str], special: set[str]
) -> None:
    def respelled(token: str) -> str:
        # BERT marks the pieces that continue a word; llama.cpp marks those that begin one.
        if token in special:
            return token
        return token.removeprefix("##") if token.startswith("##") else f"\u2581{token}"

    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_token_list([respelled(token) for token in tokens])
    writer.add_bos_token_id(tokens.index("[CLS]"))
    writer.add_eos_token_id(tokens.index("[SEP]"))
    writer.add_sep_token_id(tokens.index("[SEP]"))
    writer.add_unk_token_id(tokens.index("[UNK]"))
    writer.add_pad_token_id(tokens.index("[PAD]"))


def read_tensors(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor of a safetensors file. That library's NumPy reader cannot load bfloat16."""
    content = memoryview(path.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(bytes(content[8:header_end]))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        stored = {"BF16": "<u2", "F32": "<f4", "I64": "<i8"}[entry["dtype"]]
        values = np.frombuffer(content[header_end + start : header_end + end], stored)
        if entry["dtype"] == "BF16":
            # A bfloat16 is the upper half of a float32.
            values = (values.astype("<u4") << 16).view("<f4")
        yield name, values.reshape(entry["shape"])


def interleave_heads(weights: np.ndarray, heads: int) -> np.ndarray:
    """For rotary embeddings, Hugging Face pairs a head's two halves; llama.cpp pairs neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="its name on Hugging Face")
    parser.add_argument("target", type=Path, help="the file to write")
    arguments = parser.parse_args()
    # An interrupted run must not leave a file that passes for a whole model.
    partial = arguments.target.with_suffix(".partial")
    convert(Path(snapshot_download(arguments.model, allow_patterns=FILES)), partial)
    partial.replace(arguments.target)


if __name__ == "__main__":
    main()
