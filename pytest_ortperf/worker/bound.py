"""Calls with IO binding as an application makes them: host arrays go in, and host arrays come out.

The tuner times these functions, and copies their source into the program that it hands over. So each stands alone.
"""

from __future__ import annotations

from typing import Any

import onnxruntime as ort


def run_bound(session: Any, feed: dict[str, Any], device: str, device_id: int) -> Any:
    """Binds anew for each call, since the size of an output may depend on the values that go in."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        binding.bind_output(output.name, device, device_id)
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()


def run_in_place(session: Any, feed: dict[str, Any], device: str, device_id: int) -> Any:
    """For CUDA graphs, which read the addresses that they were captured with. Each set of shapes has its own."""
    bound = vars(session).setdefault("bound", {})
    shapes = tuple((name, feed[name].shape) for name in sorted(feed))
    if shapes not in bound:
        if bound and "tensorrt" in session.get_providers()[0].lower():
            raise ValueError(f"TensorRT has captured its only CUDA graph for {next(iter(bound))}, and got {shapes}.")
        binding, buffers, options = session.io_binding(), {}, ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(len(bound) + 1))  # onnxruntime reserves 0
        # A plugin provider's device can be reached only through its session. Older releases have no such method.
        allocate = getattr(session, "create_ortvalue_from_shape_and_type", ort.OrtValue.ortvalue_from_shape_and_type)
        for name, array in feed.items():
            buffers[name] = allocate(array.shape, array.dtype.type, device, device_id)
            binding.bind_ortvalue_input(name, buffers[name])
        for output in session.get_outputs():
            binding.bind_output(output.name, device, device_id)
        bound[shapes] = binding, buffers, options
    binding, buffers, options = bound[shapes]
    for name, array in feed.items():
        buffers[name].update_inplace(array if array.flags.c_contiguous else array.copy())
    session.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()
