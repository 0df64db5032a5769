"""The peers of kernel_speed.py. Each gives a `TimedCalls`, or None if it has no such kernel."""

import math
import multiprocessing
import os

import onnx
import onnxruntime
import torch
from onnx.helper import make_node

from opcost.benchmark.cases import CASES
from opcost.benchmark.timing import timed


def compiled(cell, operands):
    """torch.compile, specialised to this shape and thread count."""
    torch.compiler.reset()
    plain = CASES[cell.name].torchs
    return cell.timed(torch.compile(lambda *args: plain(*args), dynamic=False, fullgraph=True), operands)


def _serve(connection):
    contender = None
    while (request := connection.recv()) is not None:
        if isinstance(request, int):
            connection.send(contender(request))
        else:
            cell, threads = request
            torch.set_num_threads(threads)
            contender = cell.timed(CASES[cell.name].torchs, cell.operands())


class HugePages:
    """Eager torch with THP_MEM_ALLOC_ENABLE=1. torch reads that once, so it has a process of its own."""

    def __enter__(self):
        self.connection, theirs = multiprocessing.Pipe()
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
        multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True).start()
        del os.environ["THP_MEM_ALLOC_ENABLE"]
        return self

    def __exit__(self, *_):
        self.connection.send(None)

    def contender(self, cell):
        def ask(calls):
            self.connection.send(calls)
            return self.connection.recv()

        self.connection.send((cell, torch.get_num_threads()))
        ask(1)
        return ask


def _constant(name, value, dtype=onnx.TensorProto.FLOAT):
    shape, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    return make_node("Constant", [], [name], value=onnx.helper.make_tensor(name, dtype, shape, values))


def _var_mean(axes):
    return [
        _constant("axes", axes, onnx.TensorProto.INT64),
        make_node("ReduceMean", ["x0", "axes"], ["y1"]),
        make_node("Sub", ["x0", "y1"], ["centred"]),
        make_node("Mul", ["centred", "centred"], ["squares"]),
        make_node("ReduceMean", ["squares", "axes"], ["y0"]),
    ]


def _onnx_nodes(name, shape):
    """ONNX's own operator where there is one. Inputs are x0, x1, ... and outputs y0, y1."""

    def single(op, inputs=1, **attributes):
        return [make_node(op, [f"x{at}" for at in range(inputs)], ["y0"], **attributes)]

    gate = make_node("Sigmoid", ["x0"], ["gate"])
    return {
        "var_mean": lambda: _var_mean([-1]),
        "var_mean_first": lambda: _var_mean([0]),
        "var_mean_all": lambda: _var_mean(list(range(len(shape)))),
        "gelu_tanh": lambda: single("Gelu", approximate="tanh"),
        "gelu": lambda: single("Gelu"),
        "mish": lambda: single("Mish"),
        "tanh": lambda: single("Tanh"),
        "sigmoid": lambda: single("Sigmoid"),
        "softplus": lambda: single("Softplus"),
        "silu": lambda: [gate, make_node("Mul", ["x0", "gate"], ["y0"])],
        "swiglu": lambda: [
            gate,
            make_node("Mul", ["x0", "gate"], ["silu"]),
            make_node("Mul", ["silu", "x1"], ["y0"]),
        ],
        "softmax": lambda: single("Softmax", axis=-1),
        "softmax_first": lambda: single("Softmax", axis=0),
        "log_softmax": lambda: single("LogSoftmax", axis=-1),
        "rms_norm": lambda: single("RMSNormalization", 2),
        "layer_norm": lambda: single("LayerNormalization", 3),
        "group_norm": lambda: single("GroupNormalization", 3, num_groups=math.gcd(shape[1], 32)),
    }.get(name, list)()


def onnx_runtime(cell, operands):
    """Forward in float32 only. Its threads spin during a run, and not between runs."""
    nodes = _onnx_nodes(cell.name, operands[0].shape)
    if cell.backward or cell.dtype != "float32" or not nodes:
        return None
    feed = {f"x{at}": tensor.numpy() for at, tensor in enumerate(operands)}
    outputs = sorted(name for node in nodes for name in node.output if name in ("y0", "y1"))
    graph = onnx.helper.make_graph(
        nodes,
        cell.name,
        [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape)
            for name, x in feed.items()
        ],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    found, expected = session.run(None, feed)[0], CASES[cell.name].torchs(*operands)
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(torch.from_numpy(found).view(expected.shape), expected, rtol=1e-2, atol=1e-2)
    return timed(lambda: session.run(None, feed))
