"""A program for the exporter's Python: writes tiny checkpoints, exports each, and writes outcomes.json.

One process serves all the cases, since importing torch takes longer than they do.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import optimum.exporters.onnx
import timm
import torch
import transformers as hf

sys.path.append(str(Path(__file__).parents[2]))
from pipeline.errors import BuildError
from pipeline.sources.checkpoint import exporter

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {"vocab_size": 20, "initializer_range": 0.5, **LAYERS}
PAIR = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
PAIR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TOKENS = [[1, 5, 7, 3, 9, 2, 11, 4]]
FOLDER = Path("checkpoint")
RUNS_CODE = "open(%r, 'w')"


class Payload:
    def __reduce__(self):
        return exec, (RUNS_CODE % os.path.abspath("ran"),)


def saved(model, **changes):
    """A change to None removes that key from config.json."""
    model.eval().save_pretrained(FOLDER)
    config = json.loads((FOLDER / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, "") is not None}
    (FOLDER / "config.json").write_text(json.dumps(kept))
    return model


def classifier(**changes):
    model = saved(hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), **changes)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    (FOLDER / "vocab.txt").write_text("\n".join(words))
    return model(torch.tensor(TOKENS)).logits


def pickled(**more):
    model = saved(hf.BertModel(hf.BertConfig(**TEXT)))
    (FOLDER / "model.safetensors").unlink()
    torch.save(model.state_dict() | more, FOLDER / "pytorch_model.bin")


def own_code(**changes):
    classifier(auto_map={"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}, **changes)
    (FOLDER / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}')
    (FOLDER / "own.py").write_text(RUNS_CODE % os.path.abspath("ran"))


def llama():
    """With the config.json of transformers 5."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(rope_theta=3.0, **TEXT))
    saved(model, rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 3.0})
    return model(torch.tensor(TOKENS)).logits


def whisper():
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
    saved(
        hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=20, begin_suppress_tokens=None, **PAIR, **ids))
    )


def detr():
    config = hf.DetrConfig(backbone="resnet10t", use_pretrained_backbone=False, **PAIR)
    saved(hf.DetrForObjectDetection(config), use_pretrained_backbone=True)


def from_timm():
    from timm.models._hub import save_for_hf

    model = timm.create_model("test_resnet", num_classes=3).eval()
    save_for_hf(model, FOLDER, safe_serialization=True)
    return model(torch.ones(1, 3, 160, 160))


def cut_short():
    classifier()
    os.truncate(FOLDER / "model.safetensors", 2000)


def damaging(model, *arguments, export=optimum.exporters.onnx.onnx_export_from_model, **options):
    """An exporter that is 2% off."""
    list(model.parameters())[-1].data *= 1.02
    list(model.parameters())[-2].data *= 1.02
    export(model, *arguments, **options)


CASES = {
    "classifier": classifier,
    "llama": llama,
    "timm": from_timm,
    "whisper": whisper,
    "detr": detr,
    "pickled": pickled,
    "hostile pickle": lambda: pickled(more=Payload()),
    "spare code": own_code,
    "needed code": lambda: own_code(model_type="own"),
    "no head:text-classification": lambda: saved(hf.BertModel(hf.BertConfig(**TEXT))).config,
    "no pooler:feature-extraction": lambda: saved(hf.BertForMaskedLM(hf.BertConfig(**TEXT))).config,
    "misspelt:text-clasification": classifier,
    "cut short": cut_short,
    "damaged classifier": classifier,
    "damaged llama": llama,
}

outcomes = {}
for case, write in CASES.items():
    name, _, task = case.partition(":")
    Path(name).mkdir()
    torch.manual_seed(0)
    damage = mock.patch("optimum.exporters.onnx.onnx_export_from_model", damaging)
    with contextlib.chdir(name), damage if name.startswith("damaged") else contextlib.nullcontext():
        result = write()
        outcomes[name] = {"expected": result.tolist() if torch.is_tensor(result) else None, "error": ""}
        try:
            exporter.export("the export", task, None)
        except BuildError as error:
            outcomes[name]["error"] = str(error)
Path("outcomes.json").write_text(json.dumps(outcomes))
