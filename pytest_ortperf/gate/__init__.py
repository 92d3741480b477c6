"""Takes a case through its steps. Start with cases.py, which calls the others in order.

    jobs.py, project.py         a case that is to be run, and what all the cases of a run share
    opening.py, suite.py        giving a case its target: a model's, or a test's together with others
    compared_with.py            which commit or baseline is the old version
    other_commit.py             that commit's files and settings; when_to_collect.py says when they take a pytest run
    built_models.py             an old model that git doesn't hold, made by the setting `build`
    successors.py               following a listed model that has been replaced by another file
    migration.py                a record of an earlier release, in today's terms
    unchanged.py                leaving a case out, for --ort-changed
    plan.py                     the method, and a check for every limit
    screening.py, gather.py     measuring: in shared processes first, and then in a case's own
    explain.py, record.py       why it got slower, and the record that an update would write
    proof.py, proof_search.py   which lines of the diff cost the time
    commits.py                  which commits a slowdown since the baseline came from

Two more serve a whole run or project: weakening.py finds how a branch has weakened the gate, and history.py how a
baseline has changed.
"""
