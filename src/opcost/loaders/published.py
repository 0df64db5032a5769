"""Comparing counts with torchvision's published figures, and making detectors' work repeatable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from opcost.reports.interface import Report

_TOLERANCE = 0.001  # This is relative, and is added to the rounding of the three published decimals.
_CERTAIN = 30.0  # A logit that leaves the other classes no chance.


def make_detector_repeatable(model: Any, image: tuple[int, int] | None) -> list[str]:
    """Make a detector's work the same for any random weights, and return the notes that say how."""
    notes = []
    if image and model.transform.fixed_size:
        notes.append("The model resizes every image to {}x{}.".format(*model.transform.fixed_size))
    elif image:
        model.transform.min_size, model.transform.max_size = (min(image),), max(image)
    if not hasattr(model, "rpn"):
        return [*notes, "The weights are random, which moves the cost of choosing boxes, but not the MACs."]
    with torch.no_grad():
        for layer in (model.rpn.head.cls_logits, model.rpn.head.bbox_pred):  # Every anchor is a proposal.
            layer.weight.zero_()
        classifier = model.roi_heads.box_predictor.cls_score
        classifier.weight.zero_()
        classifier.bias[0] = _CERTAIN  # Class 0 is the background.
    model.rpn.nms_thresh = 1.0
    heads = [name for name in ("mask", "keypoint") if getattr(model.roi_heads, f"{name}_head", None)]
    idle = f" No object is found, so the {heads[0]} head doesn't run." if heads else ""
    return [
        *notes,
        "A detector's work depends on what its weights find. Here the box head gets its limit of "
        f"{model.rpn.post_nms_top_n():,} proposals an image.{idle}",
    ]


def compare(meta: Mapping[str, Any], family: str, batch: int, report: Report) -> list[str]:
    """Return a note if the count differs from the figure in the weights' metadata."""
    theirs, ours = meta.get("_ops"), report.macs / batch / 1e9
    if theirs is None or abs(ours - theirs) <= 0.0005 + _TOLERANCE * theirs:
        return []
    note = f"torchvision publishes {theirs:g} GMACs for one input."
    if family == "detection":
        note += " That was one run of its trained weights, which kept other numbers of proposals and objects."
    return [note]
