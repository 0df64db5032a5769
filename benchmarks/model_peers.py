"""The contenders of model_speed.py, each in float32 and set up for latency. See `workers.Worker`."""

import os
import sys
from functools import partial

import torch

import opcost
from benchmarks.models import build


def _inference(model, args):
    return partial(torch.inference_mode()(model), *args)


def eager(name, folder):
    return partial(_inference, *build(name))


def accelerated(name, folder, freeze):
    model, args = build(name)

    def prepare():
        result = opcost.accelerate(model, args, freeze=freeze)
        if not result.swaps:
            print(f"{name}: {result}", file=sys.stderr)
        return _inference(model, args)

    return prepare


def inductor(name, folder):
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    from torch._inductor import config

    config.freezing = True
    model, args = build(name)
    return lambda: partial(torch.no_grad()(torch.compile(model)), *args)


def export(name, folder):
    """Write the model and its arguments for the runtimes that read ONNX."""
    model, args = build(name)
    torch.onnx.export(model, args, f"{folder}/model.onnx", opset_version=20, verbose=False)
    torch.save(args, f"{folder}/args.pt")


def onnx_runtime(name, folder):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options, args = onnxruntime.SessionOptions(), torch.load(f"{folder}/args.pt")
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL

    def prepare():
        session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), args, strict=True)}
        return lambda: session.run(None, feed)[0]

    return prepare


def open_vino(name, folder):
    sys.modules["openvino.tools.ovc"] = None  # Its converter, which we don't need, is what reports usage.
    import openvino

    feed = [x.numpy() for x in torch.load(f"{folder}/args.pt")]
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings["INFERENCE_NUM_THREADS"] = torch.get_num_threads()

    def prepare():
        request = (
            openvino.Core().compile_model(f"{folder}/model.onnx", "CPU", settings).create_infer_request()
        )
        return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]

    return prepare


OURS = {"opcost": partial(accelerated, freeze=False), "opcost frozen": partial(accelerated, freeze=True)}
PEERS = {"Inductor": inductor, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
CONTENDERS = {"eager": eager, **OURS, **PEERS}
