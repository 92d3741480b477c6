"""Calls with IO binding as an application makes them: host arrays go in, and host arrays come out.

The tuner times these functions, and copies their source into the program that it hands over. So each stands alone.
"""

from __future__ import annotations

from typing import Any

import onnxruntime as ort


def run_bound(session: Any, feed: dict[str, Any], device: str, device_id: int) -> Any:
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name, device, device_id)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_in_place(session: Any, feed: dict[str, Any], device: str, device_id: int) -> Any:
    """Binds once for each set of shapes, since a CUDA graph reads the addresses that it was captured with."""
    bound = vars(session).setdefault("bound", {})
    shapes = tuple(array.shape for array in feed.values())
    if shapes not in bound:
        binding, buffers = session.io_binding(), {}
        for name, array in feed.items():
            buffers[name] = ort.OrtValue.ortvalue_from_numpy(array.copy(), device, device_id)
            binding.bind_ortvalue_input(name, buffers[name])
        for output in session.get_outputs():
            binding.bind_output(output.name, device, device_id)
        bound[shapes] = binding, buffers
    binding, buffers = bound[shapes]
    for name, array in feed.items():
        buffers[name].update_inplace(array if array.flags.c_contiguous else array.copy())
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()
