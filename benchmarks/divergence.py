"""How far quantised weights move a model's predictions from those of its 16-bit weights.

    python -m benchmarks.divergence MODEL --data FOLDER [--gguf FILE]...

It prints the mean KL divergence, in nats a token, of `--quantization int8` and `int4` and of each
GGUF file. llama.cpp's `gguf` package dequantises a file, and the same engine then reads the texts
with it. That leaves out the rounding of activations in llama.cpp, but not in kvgrove.
"""

import argparse
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from kvgrove.kernels.cpu.backend import CpuBackend
from kvgrove.kernels.cpu.int8 import Int8Matrix
from kvgrove.kernels.interface import Batch
from kvgrove.kernels.kv_cache import KVCache
from kvgrove.kernels.selection import WEIGHT_FORMATS, select_backend
from kvgrove.models.config import read_config
from kvgrove.models.decoder import Decoder
from kvgrove.models.folder.hub import locate_model
from kvgrove.models.folder.tokenizer import load_tokenizer
from kvgrove.models.weights.loader import load_decoder
from kvgrove.protocol import EngineSettings

_PAGE_TOKENS = 16
_CHUNK_TOKENS = 256
_GGUF_NAMES = {
    "token_embd": "embed_tokens",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class Score(NamedTuple):
    matrix_bytes: int
    divergences: dict[str, float]  # by text

    @property
    def divergence(self) -> float:
        return sum(self.divergences.values()) / len(self.divergences)


def read_texts(data: Path) -> dict[str, str]:
    """None of these had a part in the choice of the method, or of the weights left at 8 bits."""
    lines = (data / "mt-bench/question.jsonl").read_text().splitlines()
    messages = json.loads((data / "tau-bench/gpt-4o-airline.json").read_text())[0]["traj"]
    return {
        "questions": "\n\n".join(json.loads(line)["turns"][0] for line in lines[::2]),
        "conversation": "".join(
            f"<|im_start|>{each['role']}\n"
            f"{json.dumps(each['tool_calls']) if 'tool_calls' in each else each['content']}"
            "<|im_end|>\n"
            for each in messages[1:]
        ),
        "schemas": (data / "bfcl/BFCL_v4_simple_python.json").read_text()[:20_000],
        "passages": "\n\n".join(json.loads(line)["turns"][0] for line in lines[51::2]),
    }


class Scorer:
    def __init__(self, model: Path, texts: dict[str, str], tokens: int) -> None:
        self._model = model
        tokenizer = load_tokenizer(model)
        self._texts = {name: tokenizer.encode(text).ids[:tokens] for name, text in texts.items()}
        decoder = load(model)
        self._exact = {name: list(predict(decoder, text)) for name, text in self._texts.items()}

    def score(self, quantization: str) -> Score:
        decoder = load(self._model, quantization)
        weights = decoder.weights
        matrices = {*weights.matrices.values(), *weights.tables.values()}
        size = sum(each.stored_bytes for each in matrices if isinstance(each, Int8Matrix))
        return Score(size, self.divergences(decoder))

    def score_gguf(self, file: Path) -> Score:
        with tempfile.TemporaryDirectory() as folder:
            size = dequantize_gguf(file, self._model, Path(folder))
            return Score(size, self.divergences(load(Path(folder))))

    def divergences(self, decoder: Decoder) -> dict[str, float]:
        result = {}
        for name, text in self._texts.items():
            chunks = zip(self._exact[name], predict(decoder, text), strict=True)
            total = sum((exact.exp() * (exact - other)).sum().item() for exact, other in chunks)
            result[name] = total / len(text)
        return result


def load(folder: Path, quantization: str = "none") -> Decoder:
    config = read_config(folder)
    backend, _ = select_backend(EngineSettings(model_folder="", device="cpu"), config.dtype)
    if not isinstance(backend, CpuBackend):
        raise SystemExit("The native kernels are missing.")
    return load_decoder(folder, config, backend, weight_format=WEIGHT_FORMATS[quantization])


@torch.inference_mode()
def predict(decoder: Decoder, text: list[int]) -> Iterator[Tensor]:
    """Log-probabilities [tokens, vocabulary], a chunk at a time."""
    pages = range(-(-len(text) // _PAGE_TOKENS))
    pool = KVCache(decoder.backend, decoder.kv_shapes(_PAGE_TOKENS), len(pages))
    for start in range(0, len(text), _CHUNK_TOKENS):
        chunk = torch.tensor(text[start : start + _CHUNK_TOKENS])
        batch = Batch.pack([(start, len(chunk), pages)], _PAGE_TOKENS)
        yield decoder.forward(chunk, batch, pool, torch.arange(len(chunk))).log_softmax(1)


def dequantize_gguf(file: Path, model: Path, folder: Path) -> int:
    """Write a copy of a Llama model with the file's matrices. Returns their bytes in the file."""
    import gguf

    config = json.loads((model / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    tensors, size = load_file(model / "model.safetensors"), 0
    for stored in gguf.GGUFReader(file).tensors:
        if len(stored.shape) == 1:
            continue
        *block, role, _ = stored.name.split(".")
        layer = re.sub("^blk", "layers", ".".join([*block, ""]))
        name = "lm_head.weight" if role == "output" else f"model.{layer}{_GGUF_NAMES[role]}.weight"
        weight = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))
        if role in heads:  # GGUF puts the two rows that RoPE rotates together side by side
            weight = torch.unflatten(weight, 0, (heads[role], -1, 2)).transpose(1, 2).flatten(0, 2)
        tensors[name] = weight.to(tensors[name].dtype)
        size += int(stored.n_bytes)
    save_file(tensors, folder / "model.safetensors")
    shutil.copy(model / "config.json", folder)
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--gguf", type=Path, action="append", default=[])
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    options = parser.parse_args()
    texts = read_texts(options.data)
    scorer = Scorer(locate_model(options.model), texts, options.tokens)

    def show(name: str, score: Score) -> None:
        figures = (f"{each:.4f}" for each in (score.divergence, *score.divergences.values()))
        print(f"| {name} | {score.matrix_bytes / 1e6:.1f} | {' | '.join(figures)} |", flush=True)

    print(f"| Weights | MB | All | {' | '.join(texts)} |\n{'|---' * (len(texts) + 3)}|")
    for quantization in ("int8", "int4"):
        show(quantization, scorer.score(quantization))
    for file in options.gguf:
        show(file.stem, scorer.score_gguf(file))


if __name__ == "__main__":
    main()
