"""Timing a step without making the host wait for the device."""

from __future__ import annotations

import torch


class DeviceSpan:
    """The time between two events in a device's queue. It starts when made, and only `seconds` waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._mark()

    def stop(self) -> None:
        self._end = self._mark()

    def is_ready(self) -> bool:
        return self._end.query()

    def seconds(self) -> float:
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event
