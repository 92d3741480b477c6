"""The code that runs inside a measured process, which is called a worker.

The gate sends a worker requests through a pipe, and the worker makes the calls and answers with their times. It may
run under another interpreter than pytest's, where this package isn't installed. So all of this needs only Python 3.9,
numpy and onnxruntime, and its imports are relative.

For a model, the worker is a process of ours:

    __main__.py   starts it, by file path
    server.py     reads requests and writes replies, and forks other workers
    commands.py   answers each request: loads the model, and times its calls
    sessions.py   builds a session on the right provider, and makes a feed ready to run
    bound.py      calls with IO binding, as an application makes them
    values.py     feeds and outputs on disk
    reference.py  fixed workloads that tell a busy machine from a slow model
    tuning.py     the tuner's own requests: a user's score, and variants
    variants.py   makes those with onnxruntime's tools, which also need onnx
    layers.py     finds the layers that a variant should keep in float

For a user's code, the worker is a pytest process that runs one test (see plugin/side.py):

    calls.py      times the function that the test gave to `benchmark`
    promises.py   finishes the work of a call that returned a coroutine, a future or a generator
    blocking.py   finds how long a call holds the event loop
    watch/        logs what the test uses, and keeps the old version to its own files
    startup/      starts that watching as Python starts

Both use these:

    messages.py   the requests and their replies
    traffic.py    many calls at once, by several callers or at a rate
    clocks.py     clocks that a test can't freeze
    host.py       cores, memory and the end of the parent, on each operating system
    windows.py    the part of that for Windows

engine_cache.py has the rules for caching TensorRT's engines. The gate uses them for a model, and watch/ for code.
"""
