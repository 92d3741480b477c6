"""An ONNX model as a target: its files, its inputs, its old versions and its operators.

`target.ModelTarget` takes a model from its file to a subject that can be timed:

    step                                            module     result
    1. get the model, from a path or an address     archive    a path, from one of places/
    2. check and hash it, with its external data    files      ModelFiles
    3. read its inputs and nodes, not its weights   graph      Graph
    4. find the old model, by digest or by commit   archive    ModelFiles and a Graph, as for today's
    5. make feeds that both models can take         inputs/    Workload
    6. add a decoder's text, and other flags        parts      a Part for each
    7. join these with a runtime and a provider     subject    a ModelSubject for each side

`measure` times the subjects. After a slowdown, `why` explains it from the profiles that `subject` takes of them:

    pairing       pairs the nodes of the two profiles
    edits         compares the two files, and traces a profiled node to the file's
    matching      matches two long lists of nodes, for both of those
    differences   finds where the time went, and names the cause
    remedies      looks for a session option that brings the speed back
"""
