"""Builds of onnxruntime, their providers, and facts about this machine.

machine       `Machine`, which holds all of the below for one run
builds        runtimes, today's and those that baselines name; the machine class
virtualenvs   the cached environments that other runtimes and old packages are installed in
providers     the session for a provider and its options, and whether the provider works here
gpus          which NVIDIA GPUs a process sees, and how busy they are
"""
