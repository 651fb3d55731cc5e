"""Which files of a repository or a folder are the model's, by the names that transformers, timm and optimum give."""

import posixpath
import re
from collections.abc import Collection

CONFIG, ADAPTER = "config.json", "adapter_config.json"
ENCODER, MERGED_DECODER = "encoder_model.onnx", "decoder_model_merged.onnx"
SPLIT_DECODERS = ("decoder_model.onnx", "decoder_with_past_model.onnx")
"""For the first token and for those after it. The merged decoder holds both."""

_SIDE_FILE = re.compile(
    r"((generation|preprocessor|processor|tokenizer)_)?config\.json|chat_template\.(jinja|json)"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer|vocab|target_vocab)\.json|(vocab|merges)\.txt"
    r"|(tokenizer|spiece|spm|sentencepiece|sentencepiece\.bpe)\.model|(source|target)\.spm|bpe\.codes"
)
_WEIGHTS = (
    re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json"),
    re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json"),
)
_VARIANT = re.compile(r"[._-](quantized|b?fp?16|q?u?int\d\w*|q\d\w*|bnb4|uint8f16|optimized|O[1-4])(?=\.onnx$)")


def weight_names(names: Collection[str]) -> list[str]:
    """A checkpoint's weights, in the one format that is read."""
    return next(filter(None, (sorted(filter(pattern.fullmatch, names)) for pattern in _WEIGHTS)), [])


def is_checkpoint(names: Collection[str]) -> bool:
    return CONFIG in names and bool(weight_names(names))


def side_files(names: Collection[str], home: str = "") -> dict[str, str]:
    """What a library needs beside the graphs in the folder `home`, by file name. Those at the top fill in."""
    found = {
        posixpath.basename(name): name
        for folder in ("", home)
        for name in names
        if posixpath.dirname(name) == folder and _SIDE_FILE.fullmatch(posixpath.basename(name))
    }
    return dict(sorted(found.items()))


def needed_graphs(graphs: Collection[str]) -> list[str]:
    """Those that make up one model: in full precision, from one folder if one has them all, and with one decoder."""
    originals = [name for name in sorted(graphs) if (plain := _VARIANT.sub("", name)) == name or plain not in graphs]
    for home in ("", "onnx"):
        names = [posixpath.basename(name) for name in originals if posixpath.dirname(name) == home]
        if "model.onnx" in names and ENCODER not in names:
            names = ["model.onnx"]
        elif MERGED_DECODER in names:
            names = [name for name in names if name not in (*SPLIT_DECODERS, "model.onnx")]
        if names:
            return [posixpath.join(home, name) for name in names]
    return originals
