"""The commands' options, alone and in groups."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class By(str, Enum):
    module = "module"
    op = "op"


class Sort(str, Enum):
    flops = "flops"
    macs = "macs"
    bytes = "bytes"
    params = "params"
    calls = "calls"
    time = "time"
    lost = "lost"


class Emit(str, Enum):
    graph = "graph"
    llvm = "llvm"
    asm = "asm"
    triton = "triton"
    ptx = "ptx"


def _option(flag: str, metavar: str | None, text: str, **more: Any) -> Any:
    return Option(flag, metavar=metavar, help=text, show_default=False, **more)


def _file(flag: str, text: str) -> Any:
    return _option(flag, "FILE", text)


_NAMES = (
    "hf:NAME (or a local folder), timm:NAME, torchvision:NAME, file.py:factory, "
    "package.module:factory or model.pt2."
)
Models = Annotated[list[str], Argument(metavar="MODEL...", help=f"{_NAMES} Several give a row each.")]
Inputs = Annotated[
    list[str] | None,
    _option("--input", "SHAPE", "An input, such as 1x3x224x224 or mask=1x128:int64. Repeat it for more."),
]
Batch = Annotated[
    int | None, _option("--batch", "N", "Batch size of the default input; 1 if not given.", min=1)
]
Seq = Annotated[
    str | None, _option("--seq", "N", "For hf: tokens (128), such as 4096 or 32k, or samples of audio.")
]
Decode = Annotated[str | None, _option("--decode", "N", "For hf: generate N tokens after a prompt of --seq.")]
Image = Annotated[str | None, _option("--image", "HxW", "The size of the image, such as 448x448.")]
Audio = Annotated[str | None, _option("--audio", "TIME", "For hf: the length of the sound, such as 30s.")]
Settings = Annotated[
    list[str] | None,
    _option("--set", "KEY=VALUE", "Change a config's key or a constructor's argument. Repeat it for more."),
]
Sweep = Annotated[
    str | None,
    _option(
        "--sweep",
        "KEY=A,B",
        "A row for each value of seq, batch, decode, resolution, audio, dtype, autocast, optimizer, lora, "
        "fsdp, tp, ep, weight-bits, cache-dtype or a --set key.",
    ),
]
Optimizer = Annotated[
    str | None,
    _option(
        "--optimizer",
        "NAME",
        "Count a steady training step: adamw, adamw8bit, adam, sgd, sgd-momentum, rmsprop, adagrad, "
        "adadelta, adamax, nadam or radam.",
    ),
]
Checkpointing = Annotated[bool, _option("--checkpointing", None, "Train, recomputing each block.")]
Autocast = Annotated[str | None, _option("--autocast", "DTYPE", "Mixed precision, in bf16 or fp16.")]
Lora = Annotated[int | None, _option("--lora", "RANK", "Train LoRA adapters alone. Needs peft.", min=1)]
LoraTargets = Annotated[
    list[str] | None, _option("--lora-targets", "A,B", "The layers that get adapters, such as q_proj,v_proj.")
]
ChunkedLoss = Annotated[
    bool, _option("--chunked-loss", None, "For hf: train with no tensor of all the logits.")
]
CacheDtype = Annotated[
    str | None, _option("--cache-dtype", "DTYPE", "For hf: size the key-value cache in fp8, int8, fp4, ...")
]
Ep = Annotated[int | None, _option("--ep", "N", "For hf: spread the experts over N ranks.", min=1)]
Fsdp = Annotated[int | None, _option("--fsdp", "N", "Train as one of N ranks under FSDP2.", min=1)]
Tp = Annotated[int | None, _option("--tp", "N", "For hf: one of N tensor-parallel ranks.", min=1)]
LastLogits = Annotated[bool, _option("--last-logits", None, "For hf: run the head on the last token alone.")]
WeightBits = Annotated[
    int | None, _option("--weight-bits", "8|4", "Size linear layers' weights as quantised.")
]
On = Annotated[
    list[str] | None,
    _option("--on", "DEVICE", "Add the least time on a device: h100, a100, ..., here, or a JSON file."),
]
Tokens = Annotated[
    str | None, _option("--tokens", "N", "With --on: days and GPU-hours for this many tokens, such as 1e12.")
]
Mfu = Annotated[
    str | None, _option("--mfu", "SHARE", "With --on: the model FLOPs utilisation to expect, such as 0.4.")
]
Dtype = Annotated[str | None, _option("--dtype", "DTYPE", "float32, bfloat16, float16 or float64.")]
Device = Annotated[str | None, _option("--device", "DEVICE", "cpu, cuda, cuda:1 or, for a count, meta.")]
BackwardOption = Annotated[bool, _option("--backward", None, "Train mode, with the backward pass.")]
Pretrained = Annotated[bool, _option("--pretrained", None, "For hf: load the safetensors weights.")]
TrustRemoteCode = Annotated[
    bool, _option("--trust-remote-code", None, "For hf: run the Python code in the model's repository.")
]
ConventionOption = Annotated[
    str | None,
    _option("--convention", "NAME", "standard, matmul, executed, or weights such as exp=17,tanh=20."),
]
Strict = Annotated[bool, _option("--strict", None, "Fail on an operator that has no cost rule.")]
Threads = Annotated[int | None, _option("--threads", "N", "CPU threads; torch's choice if not given.", min=1)]
Repeats = Annotated[
    int | None, _option("--repeats", "N", "Timed runs; more for a quick model if not given.", min=1)
]
Accelerate = Annotated[
    bool, _option("--accelerate", None, "Then run it as opcost's kernels, and show before and after.")
]
NoRemedies = Annotated[
    bool, _option("--no-remedies", None, "Find the losses without trying remedies, which is quicker.")
]
QuantizeOption = Annotated[
    str | None,
    _option("--quantize", "int8|int4", "With --accelerate: round the weights, and show the error."),
]
Tolerance = Annotated[
    float | None, _option("--tolerance", "ERROR", "With --quantize: the most relative error, such as 0.05.")
]
Freeze = Annotated[
    bool, _option("--freeze", None, "With --accelerate: keep packed copies of the weights, for more speed.")
]

ByOption = Annotated[By | None, _option("--by", "module|op", "Show one table only.", case_sensitive=False)]
Depth = Annotated[
    int | None, _option("--depth", "N", "Levels of modules; what fits a screen if not given.", min=0)
]
SortOption = Annotated[
    Sort | None,
    _option("--sort", "KEY", "flops, macs, bytes, params, calls, time or lost.", case_sensitive=False),
]
Columns = Annotated[
    str | None,
    _option("--columns", "A,B:UNIT", "A table's columns and units, such as params:M,macs:G,time:ms."),
]
Names = Annotated[
    str | None, _option("--names", "A,B", "A table's names for its rows, or for a sweep's models.")
]
AddColumn = Annotated[
    list[str] | None,
    _option(
        "--add-column",
        "TITLE=A,B",
        "Add a column to a table, such as Top-1=76.1,82.1. A dash leaves a cell empty. "
        "As in CSV, quote an item that has a comma.",
    ),
]
Label = Annotated[str | None, _option("--label", "LABEL", "A table's label in LaTeX, such as tab:cost.")]
Caption = Annotated[str | None, _option("--caption", "TEXT", "The first sentence of a table's caption.")]
Json = Annotated[Path | None, _file("--json", "Save the report, to load again. - is standard output.")]
Html = Annotated[Path | None, _file("--html", "Save one self-contained page with plots.")]
Csv = Annotated[Path | None, _file("--csv", "Save every module and operator as CSV.")]
Markdown = Annotated[Path | None, Option("--markdown", "--md", metavar="FILE", help="Save Markdown.")]
Latex = Annotated[Path | None, _file("--latex", "Save the totals as a booktabs table.")]
Trace = Annotated[Path | None, _file("--trace", "Save a profile's timeline in Chrome's trace format.")]
Debug = Annotated[bool, _option("--debug", None, "Show the traceback of an error.")]


@dataclass(frozen=True)
class ModelFlags:
    """How `count` and `profile` build a model and run it. The names are those of `ModelCommand`."""

    inputs: Inputs = None
    batch: Batch = None
    seq: Seq = None
    decode: Decode = None
    image: Image = None
    audio: Audio = None
    settings: Settings = None
    dtype: Dtype = None
    device: Device = None
    backward: BackwardOption = False
    checkpointing: Checkpointing = False
    autocast: Autocast = None
    lora: Lora = None
    lora_targets: LoraTargets = None
    chunked_loss: ChunkedLoss = False
    last_logits: LastLogits = False
    pretrained: Pretrained = False
    trust_remote_code: TrustRemoteCode = False
    convention: ConventionOption = None
    strict: Strict = False


@dataclass(frozen=True)
class PlanFlags:
    """The model's options that only a count can follow, as the result doesn't really run."""

    optimizer: Optimizer = None
    fsdp: Fsdp = None
    tp: Tp = None
    ep: Ep = None
    cache_dtype: CacheDtype = None
    weight_bits: WeightBits = None


@dataclass(frozen=True)
class WeightFlags:
    """What ``--accelerate`` may do to the weights."""

    freeze: Freeze = False
    quantize: QuantizeOption = None
    tolerance: Tolerance = None


@dataclass(frozen=True)
class TargetFlags:
    """The devices to bound the time on, and the run to plan on them."""

    on: On = None
    tokens: Tokens = None
    mfu: Mfu = None


@dataclass(frozen=True)
class ViewFlags:
    """Which of one report's tables are shown, and how."""

    by: ByOption = None
    depth: Depth = None
    sort: SortOption = None


@dataclass(frozen=True)
class LayoutFlags:
    """How a table of several reports is laid out."""

    columns: Columns = None
    names: Names = None
    add_column: AddColumn = None
    label: Label = None
    caption: Caption = None


@dataclass(frozen=True)
class FileFlags:
    """The files to save."""

    json: Json = None
    html: Html = None
    csv: Csv = None
    markdown: Markdown = None
    latex: Latex = None
