"""What a model is fed: generated values, or the user's own.

`workloads` is the way in. It takes a graph and a case to a `Workload`, whose feeds a subject is timed on:

    step                                                      module        result
    1. gather what the user and the baseline have set         workloads     InputRequest
    2. read the user's files or arrays, and check them        real_inputs   feeds, which may lack inputs
    3. give every free dimension a size                       shapes        Shapes
    4. make valid values for each input that wasn't given     generate      arrays
    5. save the feeds, and describe them for a baseline       workloads     Workload, WorkloadRecord

Steps 3 and 4 have to guess what an input is for. `conventions` goes by its name and layout, and `tracing` follows it
into the graph. For a replay, `workloads` also gives the old model the same work, and makes recorded feeds again.

Stored times hold only while generated inputs stay the same, byte for byte. So a change to a guess is a change of
format, even where the new guess is better.
"""
